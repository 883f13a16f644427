#include "api/conversation.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cctype>

#include "base/error.h"

namespace millrace::api {
namespace {

using Answer = text::ReplyShape::Answer;

constexpr std::size_t kMaxMessages = 4096;
constexpr std::size_t kMaxParts = 4096;
constexpr std::size_t kMaxTools = 128;
constexpr std::size_t kMaxNameBytes = 128;
constexpr std::string_view kAnyObject = R"({"type": "object", "additionalProperties": true})";

std::string bounded_json(const Field& field, const Limits& limits) {
  std::string json = dump_json(field.json());
  if (json.size() > limits.schema_bytes)
    field.refuse(std::format("takes {} bytes; the limit is {}", json.size(), limits.schema_bytes));
  return json;
}

std::string read_content(const Field& content) {
  if (!content || !content.json().is_array()) return content.text_or("");
  std::string joined;
  for (const Field& part : content.items(kMaxParts)) {
    if (part["type"].text() != "text") part["type"].refuse("must be 'text': this model reads nothing else");
    joined += (joined.empty() ? "" : "\n") + part["text"].text();
  }
  return joined;
}

Json read_call(const Field& call) {
  const Field function = call["function"];
  Json arguments = Json::object();
  if (const Field given = function["arguments"];
      given && !(given.json().is_string() && given.text().empty())) {
    try {
      arguments = given.json().is_object() ? given.json() : parse_request_json(given.text(), "its text");
    } catch (const InputError& error) {
      given.refuse(std::format("is refused: {}", error.what()));
    }
  }
  return {{"id", call["id"].text_or("")},
          {"type", "function"},
          {"function", {{"name", function["name"].text()}, {"arguments", std::move(arguments)}}}};
}

Json read_messages(const Field& messages) {
  Json turns = Json::array();
  for (const Field& message : messages.items(kMaxMessages)) {
    std::string role = message["role"].text();
    if (role == "developer") role = "system";
    if (role != "system" && role != "user" && role != "assistant" && role != "tool")
      message["role"].refuse("must be system, developer, user, assistant or tool");
    if (role != "assistant" && !message["content"]) message["content"].refuse("is required");

    Json turn = {{"role", role}, {"content", read_content(message["content"])}};
    for (const char* key : {"name", "tool_call_id", "reasoning_content"}) {
      if (message[key]) turn[key] = message[key].text();
    }
    for (const Field& call : message["tool_calls"].items(kMaxTools))
      turn["tool_calls"].push_back(read_call(call));
    turns.push_back(std::move(turn));
  }
  if (turns.empty()) messages.refuse("must hold at least one message");
  return turns;
}

struct Tools {
  std::vector<text::ToolShape> shapes;  // A schema that is not to be enforced allows any object.
  bool any_strict = false;
};

Tools read_tools(const Field& tools, const Limits& limits, bool forced) {
  Tools result;
  if (tools) bounded_json(tools, limits);
  for (const Field& tool : tools.items(kMaxTools)) {
    if (tool["type"].text() != "function") tool["type"].refuse("must be 'function'");
    const Field function = tool["function"];
    const std::string name = function["name"].text();
    const auto plain = [](unsigned char c) {
      return std::isalnum(c) != 0 || c == '_' || c == '-' || c == '.' || c == ':';
    };
    if (name.empty() || name.size() > kMaxNameBytes || !std::ranges::all_of(name, plain))
      function["name"].refuse(std::format("must be 1 to {} letters, digits or any of _-.:", kMaxNameBytes));
    if (std::ranges::find(result.shapes, name, &text::ToolShape::name) != result.shapes.end())
      function["name"].refuse("is the name of an earlier tool");

    Json schema = function["parameters"] ? function["parameters"].object() : Json::object();
    if (schema.empty())
      schema = {{"type", "object"}, {"properties", Json::object()}, {"additionalProperties", false}};
    const bool strict = function["strict"].flag();
    result.any_strict |= strict;
    result.shapes.push_back({name, strict || forced ? dump_json(schema) : std::string(kAnyObject)});
  }
  return result;
}

// Returns whether the model is to be told of the tools.
bool read_tool_choice(const Field& body, const text::ChatTemplate& chat, const Limits& limits,
                      Request& request, text::ReplyShape& shape) {
  const Field choice = body["tool_choice"];
  const bool named = choice && choice.json().is_object();
  const std::string mode = named ? "required" : choice.text_or("auto");
  if (mode != "auto" && mode != "none" && mode != "required")
    choice.refuse("must be auto, none, required or a function");
  const bool forced = mode == "required";

  Tools tools = read_tools(body["tools"], limits, forced);
  if (named) {
    const std::string name = choice["function"]["name"].text();
    std::erase_if(tools.shapes, [&](const text::ToolShape& tool) { return tool.name != name; });
  }
  if (forced && tools.shapes.empty()) choice.refuse("asks for a function that 'tools' does not have");
  if (mode == "none" || tools.shapes.empty()) return false;
  if (!chat.tool_syntax()) {
    body["tools"].refuse(
        "cannot be used: this model's chat template writes calls in a way that Millrace cannot read. "
        "Start the server with --chat-template to choose another",
        "unsupported_parameter");
  }

  for (const text::ToolShape& tool : tools.shapes) request.tool_names.push_back(tool.name);
  shape.syntax = request.tool_syntax = *chat.tool_syntax();
  shape.several_calls = request.several_calls = body["parallel_tool_calls"].flag(true) && !named;
  if (forced) shape.answer = Answer::kNone;
  if (shape.answer != Answer::kText || tools.any_strict) shape.tools = std::move(tools.shapes);
  return true;
}

}  // namespace

text::ReplyShape read_response_format(const Field& format, const Limits& limits) {
  const std::string type = format ? format["type"].text() : "text";
  if (type == "text") return {};
  if (type != "json_object" && type != "json_schema")
    format["type"].refuse("must be text, json_object or json_schema");
  // llama.cpp's clients put a schema beside json_object.
  const Field schema = type == "json_schema" ? format["json_schema"]["schema"] : format["schema"];
  const bool any_object = type == "json_object" && !schema;
  return {.answer = Answer::kJson,
          .schema = any_object ? std::string(kAnyObject) : bounded_json(schema, limits)};
}

std::string read_conversation(const Field& body, const text::ChatTemplate& chat, const Limits& limits,
                              Request& request, text::ReplyShape& shape) {
  const Json none;
  const Json messages = read_messages(body["messages"]);
  const bool show_tools = read_tool_choice(body, chat, limits, request, shape);
  const Field variables = body["chat_template_kwargs"];
  try {
    return chat.render(messages, show_tools ? body["tools"].json() : none,
                       variables ? variables.object() : none);
  } catch (const InputError& error) {
    body["messages"].refuse(std::format("is refused by {}", error.what()));
  }
}

}  // namespace millrace::api
