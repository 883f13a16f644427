// OpenAI's /v1/responses: reading requests. Nothing is stored, so each request brings the whole conversation.
#include <nlohmann/json.hpp>

#include <climits>
#include <ctime>

#include "api/content.h"
#include "api/protocols/protocols.h"
#include "api/protocols/response_writer.h"

namespace millrace::api {
namespace {

// The size limit of a parameter that a response repeats, which a stream does three times.
constexpr std::size_t kMaxEchoedBytes = 100'000;

constexpr const char* kSearchTool = "tool_search";

std::string prefix_of(const std::string& space) { return space.empty() ? "" : space + "__"; }

// Reads a request's tools and input into a conversation.
class InputReader {
 public:
  explicit InputReader(const Setting& setting) : setting_(setting) {}

  void read_tools(const Field& list, const Field& choice) {
    const std::vector<Field> listed = read_tool_list(list, setting_);
    for (const Field& tool : listed) read_tool(tool, "");
    const bool is_chosen = choice && choice.json().is_object();
    for (const Field& tool : listed) {
      const std::string type = tool["type"].text();
      const bool is_hosted =
          type != "function" && type != "custom" && type != "namespace" && type != kSearchTool;
      const bool is_needed =
          is_chosen ? choice["type"].text() == type : tools.empty() && choice.text_or("") != "none";
      if (is_hosted && is_needed) refuse_hosted_tool(tool);
    }
    // Unless the client can search for the deferred tools, the model is told of them all.
    for (text::Tool& tool : conversation.tools) tool.is_deferred &= tools.contains(kSearchTool);
  }

  text::Message read_item(const Field& item) {
    const std::string type = item["type"].text_or(item["role"] || !item["id"] ? "message" : "item_reference");
    if (type == "message") return read_message(item);
    if (type == "function_call" || type == "custom_tool_call" || type == "tool_search_call")
      return read_call(item);
    if (type == "additional_tools") return {"system", load_tools(item["tools"])};
    text::Message message{"assistant"};
    if (type == "reasoning") {
      message.reasoning = read_content(item["content"]);
      if (message.reasoning.empty()) message.reasoning = read_content(item["summary"]);
    } else if (type == "function_call_output" || type == "custom_tool_call_output" ||
               type == "tool_search_output") {
      message = {"tool",
                 type == "tool_search_output" ? load_tools(item["tools"]) : read_content(item["output"])};
      message.call_id = item["call_id"].text_or("");
    } else {
      message = {type.ends_with("_call") ? "assistant" : "user", note_for(type)};
    }
    return message;
  }

  text::Conversation conversation;
  ClientTools tools;

 private:
  static text::Message read_message(const Field& item) {
    const std::string role = item["role"].text();
    if (role != "system" && role != "developer" && role != "user" && role != "assistant")
      item["role"].refuse("must be system, developer, user or assistant");
    return {role == "developer" ? "system" : role, read_content(item["content"])};
  }

  static text::Message read_call(const Field& item) {
    const std::string type = item["type"].text();
    const Field arguments = item["arguments"];
    text::ToolCall call{item["call_id"].text_or(""), kSearchTool};
    if (type != "tool_search_call")
      call.name = prefix_of(item["namespace"].text_or("")) + item["name"].text();
    if (type == "custom_tool_call") call.arguments = dump_json({{"input", item["input"].text_or("")}});
    if (arguments)
      call.arguments = arguments.json().is_string() ? arguments.text() : dump_json(arguments.json());
    text::Message message{"assistant"};
    message.calls.push_back(std::move(call));
    return message;
  }

  // Loads the tools that an input item brings, and returns the text that tells the model of them.
  std::string load_tools(const Field& list, const std::string& space = {}) {
    // Before the first turn there is no cached prefix to keep, so the tools can join the prompt's own list.
    const bool is_late = std::ranges::any_of(
        conversation.messages, [](const text::Message& message) { return message.role != "system"; });
    std::string text;
    for (const Field& tool : read_tool_list(list, setting_)) {
      if (tool["type"].text() == "namespace" && space.empty()) {
        append_line(text, load_tools(tool["tools"], tool["name"].text()));
        continue;
      }
      const std::string name = prefix_of(space) + tool["name"].text_or(tool["type"].text());
      const bool is_new = !tools.contains(name);
      if (is_new) read_tool(tool, space);
      const auto loaded = std::ranges::find(conversation.tools, name, &text::Tool::name);
      if (loaded == conversation.tools.end()) continue;
      if (is_new) loaded->is_deferred = is_late;
      append_line(text, announce_tool(*loaded));
    }
    return text.empty() ? "No tool was found." : text;
  }

  void read_tool(const Field& tool, const std::string& space) {
    static const Json kText = {{"type", "object"},
                               {"properties", {{"input", {{"type", "string"}}}}},
                               {"required", {"input"}},
                               {"additionalProperties", false}};
    const std::string type = tool["type"].text();
    if (type == "namespace" && space.empty()) {
      for (const Field& inner : read_tool_list(tool["tools"], setting_))
        read_tool(inner, tool["name"].text());
    } else if (type == kSearchTool && tool["execution"].text_or("") == "client") {
      const Json named = {{"name", kSearchTool}, {"description", tool["description"].text_or("")}};
      add_tool(conversation, Field(&named, tool.path()), tool["parameters"], setting_);
      tools[kSearchTool] = {kSearchTool, "", ClientTool::Kind::kSearch};
    } else if (type == "function") {
      add_tool(conversation, tool, tool["parameters"], setting_, prefix_of(space));
      tools[conversation.tools.back().name] = {tool["name"].text(), space};
    } else if (type == "custom") {
      add_tool(conversation, tool, Field(&kText, ""), setting_, prefix_of(space));
      text::Tool& added = conversation.tools.back();
      if (const Field grammar = tool["format"]["definition"])
        added.description += "\nThe input follows this grammar:\n" + grammar.text();
      added.strict = true;
      tools[added.name] = {tool["name"].text(), space, ClientTool::Kind::kCustom};
    }
  }

  const Setting& setting_;
};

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

// What a response holds before its first token.
Json empty_response(const Field& body, const Request& request) {
  Json response = {{"id", request.id},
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

  InputReader reader(setting);
  reader.read_tools(body["tools"], body["tool_choice"]);
  text::Conversation& conversation = reader.conversation;
  if (const Field instructions = body["instructions"])
    conversation.messages.push_back({"system", instructions.text()});
  const Field input = body["input"];
  if (input.json().is_string()) conversation.messages.push_back({"user", input.text()});
  for (const Field& item : input.json().is_string() ? std::vector<Field>() : input.items(kMaxMessages))
    add_or_join(conversation, reader.read_item(item));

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

  request.id = random_id("resp_");
  request.schema_field = "text.format";
  request.make_writer = [response = empty_response(body, request), tools = reader.tools](const Request& own) {
    return response_writer(own, response, tools);
  };
  add_conversation(request, std::move(conversation), body["max_output_tokens"].integer(INT_MAX, 1, INT_MAX),
                   input, setting);
  return request;
}

}  // namespace millrace::api
