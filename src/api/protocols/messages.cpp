// Anthropic's /v1/messages.
#include <nlohmann/json.hpp>

#include <climits>

#include "api/protocols/protocols.h"

namespace millrace::api {
namespace {

// A refusal would end the conversation for good, since every later request repeats the result.
std::string read_tool_result(const Field& content) {
  if (!content || !content.json().is_array()) return content.text_or("");
  std::string text;
  for (const Field& part : content.items(kMaxMessages)) {
    const std::string type = part["type"].text();
    text += text.empty() ? "" : "\n";
    text += type == "text"             ? part["text"].text()
            : type == "tool_reference" ? part["tool_name"].text()
                                       : "[Left out: this model reads only text.]";
  }
  return text;
}

void read_turn(const Field& message, text::Conversation& conversation) {
  const std::string role = message["role"].text();
  if (role != "user" && role != "assistant" && role != "system")
    message["role"].refuse("must be user or assistant");
  const Field content = message["content"];
  if (!content.json().is_array()) return add_or_join(conversation, {role, content.text()});
  text::Message turn{role};
  bool has_results = false;
  for (const Field& block : content.items(kMaxMessages)) {
    const std::string type = block["type"].text();
    if (type == "text") {
      turn.content += (turn.content.empty() ? "" : "\n") + block["text"].text();
    } else if (type == "thinking") {
      turn.thought += block["thinking"].text();
    } else if (type == "tool_use") {
      turn.calls.push_back({block["id"].text(), block["name"].text(), dump_json(block["input"].object())});
    } else if (type == "tool_result") {
      has_results = true;
      conversation.messages.push_back({.role = "tool",
                                       .content = read_tool_result(block["content"]),
                                       .call_id = block["tool_use_id"].text()});
    } else if (type != "redacted_thinking") {
      block["type"].refuse("must be text, thinking, tool_use or tool_result: this model reads nothing else");
    }
  }
  if (!has_results || !turn.content.empty()) add_or_join(conversation, std::move(turn));
}

void read_message_tools(const Field& body, const Setting& setting, text::Conversation& conversation) {
  for (const Field& tool : read_tool_list(body["tools"], setting)) {
    // The others, such as web search, run on Anthropic's servers.
    if (tool["type"].text_or("custom") == "custom")
      add_tool(conversation, tool, tool["input_schema"], setting);
  }
  const Field choice = body["tool_choice"];
  const std::string type = choice ? choice["type"].text() : "auto";
  conversation.several_calls = !choice["disable_parallel_tool_use"].flag() && type != "tool";
  choose_tools(conversation, choice, type == "any" || type == "tool" ? "required" : type,
               type == "tool" ? std::optional(std::vector{choice["name"].text()}) : std::nullopt);
}

text::Conversation read_turns(const Field& body, const Setting& setting) {
  text::Conversation conversation;
  if (const Field system = body["system"])
    conversation.messages.push_back({"system", read_text_parts(system, {"text"})});
  const std::vector<Field> messages = body["messages"].items(kMaxMessages);
  if (messages.empty()) body["messages"].refuse("must hold at least one message");
  for (const Field& message : messages) read_turn(message, conversation);
  conversation.continues =
      conversation.messages.back().role == "assistant" && conversation.messages.back().calls.empty();
  read_message_tools(body, setting, conversation);
  if (const Field thinking = body["thinking"]) conversation.thinks = thinking["type"].text() != "disabled";
  conversation.effort = read_effort(body["output_config"]["effort"]);
  if (const Field format = body["output_format"] ? body["output_format"] : body["output_config"]["format"])
    conversation.answer = read_schema(format["schema"], setting);
  return conversation;
}

class MessageWriter final : public ReplyWriter {
 public:
  explicit MessageWriter(const Request& request)
      : stream_(request.stream),
        message_({{"id", random_id("msg_")},
                  {"type", "message"},
                  {"role", "assistant"},
                  {"model", request.model},
                  {"content", Json::array()},
                  {"stop_reason", nullptr},
                  {"stop_sequence", nullptr},
                  {"usage", {{"input_tokens", request.prompts[0].tokens.size()}, {"output_tokens", 0}}}}) {}

  void write(const Update& update, std::string& out) override {
    if (!std::exchange(begun_, true)) send(out, {{"type", "message_start"}, {"message", message_}});
    const text::Delta& delta = update.delta;
    if (!delta.thought.empty()) {
      if (open_ != "thinking") open(out, {{"type", "thinking"}, {"thinking", ""}, {"signature", ""}});
      add(out, "thinking_delta", "thinking", delta.thought);
    }
    if (!delta.text.empty()) {
      if (open_ != "text") open(out, {{"type", "text"}, {"text", ""}});
      add(out, "text_delta", "text", delta.text);
    }
    for (const text::Delta::Call& call : delta.calls) {
      if (!call.name.empty())
        open(out, {{"type", "tool_use"},
                   {"id", random_id("toolu_")},
                   {"name", call.name},
                   {"input", Json::object()}});
      add(out, "input_json_delta", "partial_json", call.arguments);
    }
    if (!update.finish) return;
    close(out);
    constexpr std::array kReasons = {"end_turn", "stop_sequence", "max_tokens", "tool_use"};
    message_["stop_reason"] = kReasons[static_cast<int>(update.finish->reason)];
    if (!update.finish->stop.empty()) message_["stop_sequence"] = update.finish->stop;
  }

  void end(const Usage& usage, std::string& out) override {
    message_["usage"] = {{"input_tokens", usage.prompt - usage.cached},
                         {"cache_read_input_tokens", usage.cached},
                         {"cache_creation_input_tokens", 0},
                         {"output_tokens", usage.generated}};
    send(out,
         {{"type", "message_delta"},
          {"delta", {{"stop_reason", message_["stop_reason"]}, {"stop_sequence", message_["stop_sequence"]}}},
          {"usage", message_["usage"]}});
    send(out, {{"type", "message_stop"}});
    if (stream_) return;
    message_.erase("content");
    out = dump_json(message_);
    out.insert(1, R"("content":[)" + blocks_ + "],");
  }

 private:
  void send(std::string& out, const Json& event) const {
    if (stream_) append_event(out, event);
  }

  void open(std::string& out, Json block) {
    close(out);
    open_ = block["type"];
    send(out, {{"type", "content_block_start"}, {"index", index_}, {"content_block", block}});
    block_ = std::move(block);
  }

  void add(std::string& out, const char* type, const char* key, const std::string& text) {
    send(out, {{"type", "content_block_delta"}, {"index", index_}, {"delta", {{"type", type}, {key, text}}}});
    if (!stream_) text_ += text;
  }

  void close(std::string& out) {
    if (open_.empty()) return;
    // Clients send back only a thought that has one. Nothing checks it.
    if (open_ == "thinking") {
      block_["signature"] = "unsigned";
      send(out, {{"type", "content_block_delta"},
                 {"index", index_},
                 {"delta", {{"type", "signature_delta"}, {"signature", block_["signature"]}}}});
    }
    send(out, {{"type", "content_block_stop"}, {"index", index_++}});
    // Arguments go out as the model wrote them, since reading them could round a number.
    const bool is_call = open_ == "tool_use";
    const std::string key = is_call ? "input" : open_;
    block_.erase(key);
    const std::string value = !is_call ? dump_json(text_) : Json::accept(text_) ? text_ : "{}";
    blocks_ +=
        (blocks_.empty() ? "" : ",") + dump_json(block_).insert(1, std::format(R"("{}":{},)", key, value));
    open_.clear();
    text_.clear();
  }

  bool stream_;
  Json message_;
  bool begun_ = false;
  int index_ = 0;
  std::string open_;  // The type of the block that is being written.
  Json block_;
  std::string text_;
  std::string blocks_;
};

}  // namespace

Request read_message(const Field& body, const Setting& setting) {
  Request request = begin_request(body, setting, body["stop_sequences"]);
  refuse_unsupported(body, {{"container", nullptr}, {"mcp_servers", Json::array()}});
  request.schema_field = "output_config.format";
  request.make_writer = [](const Request& own) { return std::make_unique<MessageWriter>(own); };
  add_conversation(request, read_turns(body, setting), body["max_tokens"].integer(INT_MAX, 1, INT_MAX),
                   body["messages"], setting);
  return request;
}

Request count_message_tokens(const Field& body, const Setting& setting) {
  return {.answer = dump_json(
              {{"input_tokens", read_message(body, without_context(setting)).prompts[0].tokens.size()}})};
}

std::string message_error(const Refusal& refusal, bool in_stream) {
  Json error = refusal.json();
  const std::map<int, const char*> types = {
      {404, "not_found_error"}, {413, "request_too_large"}, {500, "api_error"}, {503, "overloaded_error"}};
  if (types.contains(refusal.status)) error["type"] = types.at(refusal.status);
  const Json body = {{"type", "error"}, {"error", error}};
  std::string event;
  append_event(event, body);
  return in_stream ? event : dump_json(body);
}

}  // namespace millrace::api
