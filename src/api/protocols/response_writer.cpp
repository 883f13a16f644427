// OpenAI's /v1/responses: writing replies.
#include "api/protocols/response_writer.h"

#include <nlohmann/json.hpp>

#include "api/protocols/protocols.h"

namespace millrace::api {
namespace {

class ResponseWriter final : public ReplyWriter {
 public:
  ResponseWriter(const Request& request, Json response, ClientTools tools)
      : stream_(request.stream), response_(std::move(response)), tools_(std::move(tools)) {}

  void begin(const Usage& /*usage*/, std::string& out) override {
    for (const char* type : {"created", "in_progress"}) send(out, type, {{"response", response_}});
  }

  void keep_alive(std::string& out) override { send(out, "in_progress", {{"response", response_}}); }

  void write(const Update& update, std::string& out) override {
    if (!update.delta.reasoning.empty()) add_text(out, "reasoning", update.delta.reasoning);
    if (!update.delta.text.empty()) add_text(out, "message", update.delta.text);
    for (const text::Delta::Call& call : update.delta.calls) add_call(out, call);
    if (!update.finish) return;
    const bool is_cut_off = update.finish->is_cut_off();
    response_["status"] = is_cut_off ? "incomplete" : "completed";
    if (is_cut_off) response_["incomplete_details"] = {{"reason", "max_output_tokens"}};
    close(out, response_["status"]);
  }

  void end(const Usage& usage, std::string& out) override {
    response_["usage"] = {
        {"input_tokens", usage.prompt},
        {"input_tokens_details", {{"cached_tokens", usage.cached}, {"cache_write_tokens", 0}}},
        {"output_tokens", usage.generated},
        {"output_tokens_details", {{"reasoning_tokens", usage.reasoning}}},
        {"total_tokens", usage.prompt + usage.generated}};
    send(out, response_["status"], {{"response", response_}});
    if (!stream_) out = dump_json(response_);
  }

 private:
  void send(std::string& out, const std::string& type, const Json& members) {
    Json event = {{"type", "response." + type}, {"sequence_number", events_++}};
    event.update(members);
    if (stream_) append_event(out, event);
  }

  void send_for_item(std::string& out, const std::string& type, Json members) {
    members.update({{"item_id", item_["id"]}, {"output_index", response_["output"].size()}});
    if (item_.contains("content")) members["content_index"] = 0;
    if (type.starts_with("output_text")) members["logprobs"] = Json::array();
    send(out, type, members);
  }

  [[nodiscard]] bool is_open(const char* type) const { return item_.is_object() && item_["type"] == type; }
  [[nodiscard]] std::string text_type() const {
    return is_open("message") ? "output_text" : "reasoning_text";
  }

  [[nodiscard]] Json part() const {
    Json part = {{"type", text_type()}, {"text", text_}};
    if (is_open("message")) part["annotations"] = Json::array();
    return part;
  }

  void open(std::string& out, Json item) {
    close(out, "completed");
    item_ = std::move(item);
    item_["status"] = "in_progress";
    send(out, "output_item.added", {{"output_index", response_["output"].size()}, {"item", item_}});
  }

  void add_text(std::string& out, const char* type, const std::string& text) {
    if (!is_open(type)) {
      const bool is_message = type == std::string_view("message");
      Json item = {
          {"type", type}, {"id", random_id(is_message ? "msg_" : "rs_")}, {"content", Json::array()}};
      item.update(is_message ? Json{{"role", "assistant"}} : Json{{"summary", Json::array()}});
      open(out, item);
      send_for_item(out, "content_part.added", {{"part", part()}});
    }
    text_ += text;
    send_for_item(out, text_type() + ".delta", {{"delta", text}});
  }

  static Json empty_call(const ClientTool& tool) {
    Json item = {{"type", "function_call"}, {"id", random_id("fc_")}, {"call_id", random_id("call_")}};
    if (tool.kind == ClientTool::Kind::kSearch) {
      item.update({{"type", "tool_search_call"}, {"execution", "client"}, {"arguments", Json::object()}});
    } else if (tool.kind == ClientTool::Kind::kCustom) {
      item.update(
          {{"type", "custom_tool_call"}, {"id", random_id("ctc_")}, {"name", tool.name}, {"input", ""}});
    } else {
      item.update({{"name", tool.name}, {"arguments", ""}});
    }
    if (!tool.space.empty()) item["namespace"] = tool.space;
    return item;
  }

  void add_call(std::string& out, const text::Delta::Call& call) {
    if (!call.name.empty()) open(out, empty_call(tools_.try_emplace(call.name, call.name).first->second));
    text_ += call.arguments;
    if (is_open("function_call"))
      send_for_item(out, "function_call_arguments.delta", {{"delta", call.arguments}});
  }

  void close(std::string& out, const Json& status) {
    if (item_.is_null()) return;
    if (is_open("function_call")) {
      item_["arguments"] = text_;
      send_for_item(out, "function_call_arguments.done", {{"name", item_["name"]}, {"arguments", text_}});
    } else if (is_open("tool_search_call")) {
      item_["arguments"] = try_parse_json(text_).value_or(Json::object());
    } else if (is_open("custom_tool_call")) {
      const Json arguments = try_parse_json(text_).value_or(Json::object());
      item_["input"] = arguments.contains("input") ? arguments["input"] : Json("");
      send_for_item(out, "custom_tool_call_input.delta", {{"delta", item_["input"]}});
      send_for_item(out, "custom_tool_call_input.done", {{"input", item_["input"]}});
    } else {
      item_["content"].push_back(part());
      send_for_item(out, text_type() + ".done", {{"text", text_}});
      send_for_item(out, "content_part.done", {{"part", part()}});
    }
    item_["status"] = status;
    send(out, "output_item.done", {{"output_index", response_["output"].size()}, {"item", item_}});
    response_["output"].push_back(std::exchange(item_, nullptr));
    text_.clear();
  }

  bool stream_;
  Json response_;
  ClientTools tools_;
  int events_ = 0;
  Json item_;  // The output item that is being written.
  std::string text_;
};

}  // namespace

std::unique_ptr<ReplyWriter> response_writer(const Request& request, Json response, ClientTools tools) {
  return std::make_unique<ResponseWriter>(request, std::move(response), std::move(tools));
}

void append_event(std::string& out, const Json& event) {
  out +=
      std::format("event: {}\ndata: {}\n\n", event["type"].get_ref<const std::string&>(), dump_json(event));
}

std::string response_error(const Refusal& refusal, bool in_stream) {
  if (!in_stream) return completion_error(refusal, false);
  // Codex looks for the error inside the response, and OpenAI's SDK looks beside the response.
  std::string event;
  append_event(
      event,
      {{"type", "response.failed"},
       {"response",
        {{"object", "response"}, {"status", "failed"}, {"output", Json::array()}, {"error", refusal.json()}}},
       {"error", refusal.json()}});
  return event;
}

}  // namespace millrace::api
