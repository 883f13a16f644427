// OpenAI's /v1/responses. Nothing is stored, so each request brings the whole conversation.
#include <nlohmann/json.hpp>

#include <climits>
#include <ctime>

#include "api/protocols/protocols.h"

namespace millrace::api {
namespace {

// Of a parameter that a response repeats, as a stream does three times.
constexpr std::size_t kMaxEchoedBytes = 100'000;

// What the client calls a tool that the model knows as a plain function.
struct ClientTool {
  std::string name;
  std::string space;
  bool takes_text = false;
};
using ClientTools = std::map<std::string, ClientTool>;

std::string prefix_of(const std::string& space) { return space.empty() ? "" : space + "__"; }

void read_tool(const Field& tool, const std::string& space, const Setting& setting,
               text::Conversation& conversation, ClientTools& known) {
  static const Json kText = {{"type", "object"},
                             {"properties", {{"input", {{"type", "string"}}}}},
                             {"required", {"input"}},
                             {"additionalProperties", false}};
  const std::string type = tool["type"].text();
  if (type == "namespace" && space.empty()) {
    for (const Field& inner : read_tool_list(tool["tools"], setting))
      read_tool(inner, tool["name"].text(), setting, conversation, known);
  }
  // The others, such as web search, run on OpenAI's servers. Codex offers one with every request.
  if (type != "function" && type != "custom") return;
  add_tool(conversation, tool, type == "custom" ? Field(&kText, "") : tool["parameters"], setting,
           prefix_of(space));
  text::Tool& added = conversation.tools.back();
  if (type == "custom" && tool["format"]["definition"])
    added.description += "\nThe input follows this grammar:\n" + tool["format"]["definition"].text();
  added.strict |= type == "custom";
  known[added.name] = {tool["name"].text(), space, type == "custom"};
}

void read_tool_choice(const Field& choice, const Setting& setting, text::Conversation& conversation) {
  if (!choice || !choice.json().is_object())
    return choose_tools(conversation, choice, choice.text_or("auto"));
  const bool lists = choice["type"].text() == "allowed_tools";
  std::vector<std::string> names;
  for (const Field& tool : lists ? read_tool_list(choice["tools"], setting) : std::vector{choice})
    names.push_back(prefix_of(tool["namespace"].text_or("")) + tool["name"].text_or(""));
  conversation.several_calls &= lists;
  choose_tools(conversation, choice, lists ? choice["mode"].text_or("auto") : "required", names);
}

// A refusal would end the conversation for good, since every later request repeats the output.
std::string read_output(const Field& output) {
  if (!output.json().is_array()) return output.text();
  std::string text;
  for (const Field& part : output.items(kMaxMessages))
    text += (text.empty() ? "" : "\n") + part["text"].text_or("[Left out: this model reads only text.]");
  return text;
}

text::Message read_item(const Field& item) {
  const std::string type = item["type"].text_or("message");
  if (type == "message") {
    const std::string role = item["role"].text();
    if (role != "system" && role != "developer" && role != "user" && role != "assistant")
      item["role"].refuse("must be system, developer, user or assistant");
    return {role == "developer" ? "system" : role,
            read_text_parts(item["content"], {"input_text", "output_text", "text", "refusal"})};
  }
  if (type == "reasoning") {
    const std::string whole = read_text_parts(item["content"], {"reasoning_text", "text"});
    return {.role = "assistant",
            .thought = whole.empty() ? read_text_parts(item["summary"], {"summary_text"}) : whole};
  }
  if (type == "function_call" || type == "custom_tool_call") {
    const std::string arguments = type == "function_call" ? item["arguments"].text_or("")
                                                          : dump_json({{"input", item["input"].text()}});
    return {.role = "assistant",
            .calls = {{item["call_id"].text(), prefix_of(item["namespace"].text_or("")) + item["name"].text(),
                       arguments}}};
  }
  if (type != "function_call_output" && type != "custom_tool_call_output")
    item["type"].refuse("must be message, reasoning, or a call of a function or custom tool or its output");
  return {.role = "tool", .content = read_output(item["output"]), .call_id = item["call_id"].text()};
}

class ResponseWriter final : public ReplyWriter {
 public:
  ResponseWriter(const Request& request, Json response, ClientTools tools)
      : stream_(request.stream), response_(std::move(response)), tools_(std::move(tools)) {}

  void write(const Update& update, std::string& out) override {
    if (events_ == 0) {
      for (const char* type : {"created", "in_progress"}) send(out, type, {{"response", response_}});
    }
    if (!update.delta.thought.empty()) add_text(out, "reasoning", update.delta.thought);
    if (!update.delta.text.empty()) add_text(out, "message", update.delta.text);
    for (const text::Delta::Call& call : update.delta.calls) add_call(out, call);
    if (!update.finish) return;
    const bool is_cut_off = update.finish->reason == Finish::Reason::kLength;
    response_["status"] = is_cut_off ? "incomplete" : "completed";
    if (is_cut_off) response_["incomplete_details"] = {{"reason", "max_output_tokens"}};
    close(out, response_["status"]);
  }

  void end(const Usage& usage, std::string& out) override {
    response_["usage"] = {
        {"input_tokens", usage.prompt},
        {"input_tokens_details", {{"cached_tokens", usage.cached}, {"cache_write_tokens", 0}}},
        {"output_tokens", usage.generated},
        {"output_tokens_details", {{"reasoning_tokens", usage.thought}}},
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

  void add_call(std::string& out, const text::Delta::Call& call) {
    if (!call.name.empty()) {
      const ClientTool& tool = tools_.try_emplace(call.name, call.name).first->second;
      Json item = {{"type", tool.takes_text ? "custom_tool_call" : "function_call"},
                   {"id", random_id(tool.takes_text ? "ctc_" : "fc_")},
                   {"call_id", random_id("call_")},
                   {"name", tool.name},
                   {tool.takes_text ? "input" : "arguments", ""}};
      if (!tool.space.empty()) item["namespace"] = tool.space;
      open(out, item);
    }
    text_ += call.arguments;
    if (is_open("function_call"))
      send_for_item(out, "function_call_arguments.delta", {{"delta", call.arguments}});
  }

  void close(std::string& out, const Json& status) {
    if (item_.is_null()) return;
    if (is_open("function_call")) {
      item_["arguments"] = text_;
      send_for_item(out, "function_call_arguments.done", {{"name", item_["name"]}, {"arguments", text_}});
    } else if (is_open("custom_tool_call")) {
      const Json arguments = Json::parse(text_, nullptr, false);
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
  Json item_;  // That is being written.
  std::string text_;
};

// What a response holds before its first token.
Json empty_response(const Field& body, const Request& request) {
  Json response = {{"id", random_id("resp_")},
                   {"object", "response"},
                   {"created_at", std::time(nullptr)},
                   {"status", "in_progress"},
                   {"model", request.model},
                   {"output", Json::array()},
                   {"error", nullptr},
                   {"incomplete_details", nullptr},
                   {"usage", nullptr},
                   {"store", false},
                   {"tools", Json::array()},
                   {"tool_choice", "auto"},
                   {"parallel_tool_calls", true},
                   {"temperature", request.sampling.temperature},
                   {"top_p", request.sampling.top_p}};
  for (const char* key : {"tools", "tool_choice", "parallel_tool_calls", "temperature", "top_p",
                          "max_output_tokens", "text", "reasoning", "metadata"}) {
    if (body[key] && dump_json(body[key].json()).size() <= kMaxEchoedBytes) response[key] = body[key].json();
  }
  return response;
}

}  // namespace

Request read_response(const Field& body, const Setting& setting) {
  Request request = begin_request(body, setting, body["stop"]);
  for (const char* key : {"previous_response_id", "conversation", "prompt"}) {
    if (body[key])
      body[key].refuse("is not supported: nothing is stored here, so send the whole conversation as 'input'",
                       "unsupported_parameter");
  }
  refuse_unsupported(body, {{"background", false}, {"top_logprobs", 0}});

  text::Conversation conversation;
  if (const Field instructions = body["instructions"])
    conversation.messages.push_back({"system", instructions.text()});
  const Field input = body["input"];
  if (input.json().is_string()) conversation.messages.push_back({"user", input.text()});
  for (const Field& item : input.json().is_string() ? std::vector<Field>() : input.items(kMaxMessages))
    add_or_join(conversation, read_item(item));

  ClientTools tools;
  for (const Field& tool : read_tool_list(body["tools"], setting))
    read_tool(tool, "", setting, conversation, tools);
  conversation.several_calls = body["parallel_tool_calls"].flag(true);
  read_tool_choice(body["tool_choice"], setting, conversation);
  conversation.effort = read_effort(body["reasoning"]["effort"]);
  const Field format = body["text"]["format"];
  if (const std::string type = format["type"].text_or("text"); type != "text") {
    if (type != "json_object" && type != "json_schema")
      format["type"].refuse("must be text, json_object or json_schema");
    conversation.answer =
        type == "json_object" ? any_object_schema() : read_schema(format["schema"], setting);
  }

  request.schema_field = "text.format";
  request.make_writer = [response = empty_response(body, request), tools](const Request& own) {
    return std::make_unique<ResponseWriter>(own, response, tools);
  };
  add_conversation(request, std::move(conversation), body["max_output_tokens"].integer(INT_MAX, 1, INT_MAX),
                   input, setting);
  return request;
}

void append_event(std::string& out, const Json& event) {
  out +=
      std::format("event: {}\ndata: {}\n\n", event["type"].get_ref<const std::string&>(), dump_json(event));
}

std::string response_error(const Refusal& refusal, bool in_stream) {
  if (!in_stream) return completion_error(refusal, false);
  // Codex looks inside the response, and OpenAI's SDK beside it.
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
