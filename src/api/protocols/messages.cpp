// Anthropic's /v1/messages.
#include <nlohmann/json.hpp>

#include <climits>

#include "api/content.h"
#include "api/protocols/protocols.h"

namespace millrace::api {
namespace {

std::string read_tool_reference(const Field& name, text::Conversation& conversation) {
  const auto tool = std::ranges::find(conversation.tools, name.text_or(""), &text::Tool::name);
  return tool == conversation.tools.end() ? name.text_or("") : announce_tool(*tool);
}

// Reads a tool addition, which either names one of the request's tools or brings the whole definition of
// another.
std::string read_tool_addition(const Field& added, const Setting& setting, text::Conversation& conversation) {
  const Field definition = added["definition"];
  if (!definition) return read_tool_reference(added["name"], conversation);
  if (definition["input_schema"] &&
      std::ranges::count(conversation.tools, definition["name"].text(), &text::Tool::name) == 0) {
    add_tool(conversation, definition, definition["input_schema"], setting);
    conversation.tools.back().is_deferred = true;
  }
  return read_tool_reference(definition["name"], conversation);
}

text::Message read_tool_result(const Field& block, text::Conversation& conversation) {
  const Field content = block["content"];
  text::Message result{"tool"};
  result.call_id = block["tool_use_id"].text();
  if (block["is_error"].flag()) result.content = "The call failed.";
  if (!content || !content.json().is_array()) {
    append_line(result.content, read_content(content));
    return result;
  }
  for (const Field& part : content.items(kMaxMessages)) {
    const bool is_reference = part.json().is_object() && part["type"].text_or("") == "tool_reference";
    append_line(result.content,
                is_reference ? read_tool_reference(part["tool_name"], conversation) : read_part(part));
  }
  return result;
}

void read_turn(const Field& message, const Setting& setting, text::Conversation& conversation) {
  const std::string role = message["role"].text();
  if (role != "user" && role != "assistant" && role != "system")
    message["role"].refuse("must be user or assistant");
  const Field content = message["content"];
  if (!content.json().is_array()) return add_or_join(conversation, {role, content.text()});
  text::Message turn{role};
  bool has_results = false;
  for (const Field& block : content.items(kMaxMessages)) {
    const std::string type = block["type"].text();
    if (type == "thinking") {
      turn.reasoning += block["thinking"].text_or("");
    } else if (type == "tool_use") {
      const std::string input = block["input"] ? dump_json(block["input"].json()) : "";
      turn.calls.push_back({block["id"].text(), block["name"].text(), input});
    } else if (type == "tool_result") {
      has_results = true;
      conversation.messages.push_back(read_tool_result(block, conversation));
    } else if (type == "tool_addition") {
      append_line(turn.content, read_tool_addition(block["tool"], setting, conversation));
    } else if (type == "tool_removal") {
      append_line(turn.content,
                  std::format("The tool {} can no longer be called.", block["tool"]["name"].text_or("")));
    } else if (type == "compaction" && block["content"]) {
      append_line(turn.content, read_content(block["content"]));
    } else if (type != "redacted_thinking") {
      append_line(turn.content, read_part(block));
    }
  }
  if (!has_results || !turn.content.empty()) add_or_join(conversation, std::move(turn));
}

void read_message_tools(const Field& body, const Setting& setting, text::Conversation& conversation) {
  const Field choice = body["tool_choice"];
  const std::vector<Field> tools = read_tool_list(body["tools"], setting);
  bool searches_on_server = false;
  for (const Field& tool : tools) {
    const std::string type = tool["type"].text_or("custom");
    searches_on_server |= type.starts_with("tool_search_tool");
    if (type == "custom") {
      add_tool(conversation, tool, tool["input_schema"], setting);
    } else if (choice["name"] && choice["name"].text() == tool["name"].text_or("")) {
      refuse_hosted_tool(tool);
    }
  }
  if (!tools.empty() && conversation.tools.empty() && choice["type"].text_or("") != "none")
    refuse_hosted_tool(tools.front());
  // Nothing here would search for the deferred tools, so the model is told of them all.
  for (text::Tool& tool : conversation.tools) tool.is_deferred &= !searches_on_server;
}

void read_message_tool_choice(const Field& choice, text::Conversation& conversation) {
  const std::string type = choice ? choice["type"].text() : "auto";
  conversation.several_calls = !choice["disable_parallel_tool_use"].flag() && type != "tool";
  choose_tools(conversation, choice, type == "any" || type == "tool" ? "required" : type,
               type == "tool" ? std::optional(std::vector{choice["name"].text()}) : std::nullopt);
}

text::Conversation read_turns(const Field& body, const Setting& setting) {
  text::Conversation conversation;
  if (const Field system = body["system"]) conversation.messages.push_back({"system", read_content(system)});
  const std::vector<Field> messages = body["messages"].items(kMaxMessages);
  if (messages.empty()) body["messages"].refuse("must hold at least one message");
  read_message_tools(body, setting, conversation);
  for (const Field& message : messages) read_turn(message, setting, conversation);
  conversation.continues =
      conversation.messages.back().role == "assistant" && conversation.messages.back().calls.empty();
  read_message_tool_choice(body["tool_choice"], conversation);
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
        message_({{"id", request.id},
                  {"type", "message"},
                  {"role", "assistant"},
                  {"model", request.model},
                  {"content", Json::array()},
                  {"stop_reason", nullptr},
                  {"stop_sequence", nullptr}}) {}

  void begin(const Usage& usage, std::string& out) override {
    message_["usage"] = usage_of({usage.prompt, usage.cached});
    send(out, {{"type", "message_start"}, {"message", message_}});
  }

  void keep_alive(std::string& out) override { send(out, {{"type", "ping"}}); }

  void write(const Update& update, std::string& out) override {
    const text::Delta& delta = update.delta;
    if (!delta.reasoning.empty()) {
      if (open_ != "thinking") open(out, {{"type", "thinking"}, {"thinking", ""}, {"signature", ""}});
      add(out, "thinking_delta", "thinking", delta.reasoning);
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
    constexpr std::array kReasons = {"end_turn", "stop_sequence", "max_tokens",
                                     "model_context_window_exceeded", "tool_use"};
    message_["stop_reason"] = kReasons[static_cast<int>(update.finish->reason)];
    if (!update.finish->stop.empty()) message_["stop_sequence"] = update.finish->stop;
  }

  void end(const Usage& usage, std::string& out) override {
    message_["usage"] = usage_of(usage);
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
  static Json usage_of(const Usage& usage) {
    return {{"input_tokens", usage.prompt - usage.cached},
            {"cache_read_input_tokens", usage.cached},
            {"cache_creation_input_tokens", 0},
            {"output_tokens", usage.generated}};
  }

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
    // Clients send back a reasoning block only if it has a signature. Nothing checks the signature.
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
  request.id = random_id("msg_");
  request.schema_field = "output_config.format";
  request.make_writer = [](const Request& own) { return std::make_unique<MessageWriter>(own); };
  add_conversation(request, read_turns(body, setting), body["max_tokens"].integer(INT_MAX, 0, INT_MAX),
                   body["messages"], setting);
  return request;
}

Request count_message_tokens(const Field& body, const Setting& setting) {
  const std::size_t tokens = read_message(body, without_context(setting)).prompts[0].tokens.size();
  return answered({{"input_tokens", tokens}});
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
