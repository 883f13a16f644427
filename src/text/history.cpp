#include "text/history.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <map>

#include "base/budget.h"
#include "base/text.h"
#include "grammar/keywords.h"

namespace millrace::text {
namespace {

using Messages = std::vector<Message>;

// Whether the prompt holds the content of every message.
bool writes_whole(const chat::Chat& chat, const chat::ChatInput& input) {
  try {
    const std::string prompt = chat.apply(input).prompt;
    return std::ranges::all_of(input.messages, [&](const Message& message) {
      return prompt.find(message.content) != std::string::npos;
    });
  } catch (const InputError&) {
    return false;
  }
}

grammar::PythonSpellings python_spellings_of(const chat::Chat& chat, const std::vector<chat::Tool>& tools) {
  const auto prompt_with = [&](const std::string& value) {
    const Message call{.role = "assistant", .calls = {{"call00000", "probe", R"({"probe": )" + value + "}"}}};
    const Message result{.role = "tool", .name = "probe", .call_id = "call00000"};
    try {
      return chat.apply({{{"user", "probe_question"}, call, result}, tools}).prompt;
    } catch (const InputError&) {
      return std::string();
    }
  };
  const auto count = [](const std::string& text, const char* word) {
    int found = 0;
    for (std::size_t at = 0; (at = text.find(word, at)) != std::string::npos; ++at) ++found;
    return found;
  };
  const std::string usual = prompt_with("0");
  const auto writes = [&](const char* value, const char* spelling) {
    return count(prompt_with(value), spelling) > count(usual, spelling);
  };
  return {writes("null", "None"), writes("true", "True"), writes(R"(["probe"])", "['probe']")};
}

std::string paragraphs(const std::string& first, const std::string& second) {
  return first + (first.empty() || second.empty() ? "" : "\n\n") + second;
}

// Writes JSON with a space after each comma and colon, as Python does, since that is what models have seen.
std::string spaced_json(const Json& value) {
  if (!value.is_structured()) return dump_json(value);
  std::vector<std::string> parts;
  for (const auto& [key, inner] : value.items())
    parts.push_back((value.is_object() ? dump_json(key) + ": " : "") + spaced_json(inner));
  return (value.is_object() ? "{" : "[") + join(parts, ", ") + (value.is_object() ? "}" : "]");
}

void describe_tools(chat::ChatInput& input, bool with_syntax) {
  std::string guide = "These functions are available:";
  for (const chat::Tool& tool : input.tools) {
    Json function = {
        {"name", tool.name}, {"description", tool.description}, {"parameters", Json::parse(tool.parameters)}};
    if (tool.description.empty()) function.erase("description");
    guide += "\n" + spaced_json(function);
  }
  if (with_syntax)
    guide +=
        "\n\nTo call one, answer in this form:\n<tool_call>\n{\"name\": \"...\", \"arguments\": "
        "{...}}\n</tool_call>";
  if (input.messages[0].role != "system") input.messages.insert(input.messages.begin(), {.role = "system"});
  input.messages[0].content = paragraphs(input.messages[0].content, guide);
}

Messages with_calls_as_text(Messages messages) {
  Messages turns;
  bool after_result = false;
  for (Message& message : messages) {
    for (const ToolCall& call : std::exchange(message.calls, {})) {
      message.content +=
          std::format("{}<tool_call>\n{}\n</tool_call>", message.content.empty() ? "" : "\n",
                      spaced_json({{"name", call.name}, {"arguments", Json::parse(call.arguments)}}));
    }
    const bool is_result = message.role == "tool";
    if (is_result) message = {"user", "<tool_response>\n" + message.content + "\n</tool_response>"};
    if (std::exchange(after_result, is_result) && is_result) {
      turns.back().content += "\n" + message.content;
    } else {
      turns.push_back(std::move(message));
    }
  }
  return turns;
}

// Gives each call an assistant turn of its own, followed by the call's result.
Messages with_single_calls(Messages messages) {
  Messages turns;
  for (auto message = messages.begin(); message != messages.end();) {
    const std::vector<ToolCall> calls = message->calls;
    turns.push_back(std::move(*message++));
    if (calls.size() < 2) continue;
    const auto results_end =
        std::find_if(message, messages.end(), [](const Message& one) { return one.role != "tool"; });
    for (const ToolCall& call : calls) {
      Budget::check();
      if (&call != calls.data()) turns.push_back({.role = "assistant"});
      turns.back().calls = {call};
      if (message == results_end) continue;
      const auto result = std::ranges::find(message, results_end, call.id, &Message::call_id);
      if (result != results_end) std::iter_swap(message, result);
      turns.push_back(std::move(*message++));
    }
  }
  return turns;
}

void label_calls(Messages& messages, TemplateCapabilities::Ids ids) {
  std::map<std::string, ToolCall> latest;  // The latest call with each of the client's ids.
  int count = 0;
  for (Message& message : messages) {
    for (ToolCall& call : message.calls) {
      ToolCall& labelled = latest[call.id];
      if (ids == TemplateCapabilities::Ids::kNamed)
        call.id = std::format("functions.{}:{}", call.name, count);
      if (ids == TemplateCapabilities::Ids::kNineCharacters && call.id.size() != 9)
        call.id = std::format("call{:05}", count % 100'000);
      labelled = {call.id, call.name};
      ++count;
    }
    if (message.role != "tool") continue;
    const auto call = latest.find(message.call_id);
    if (call == latest.end()) continue;
    message.call_id = call->second.id;
    if (message.name.empty()) message.name = call->second.name;
  }
}

// Joins the leading system messages into one. Later ones become part of a user's turn, and so do the leading
// ones unless `keeps_first` is set.
Messages with_fewer_system_turns(Messages messages, bool keeps_first) {
  Messages turns;
  bool after_system = false;
  for (Message& message : messages) {
    const bool is_system = message.role == "system";
    const bool is_first = turns.empty() || turns.back().role == "system";
    if (is_system && !(keeps_first && is_first)) message.role = "user";
    if (!turns.empty() && turns.back().role == message.role && (is_system || after_system)) {
      turns.back().content = paragraphs(turns.back().content, message.content);
    } else {
      turns.push_back(std::move(message));
    }
    after_system = is_system;
  }
  return turns;
}

}  // namespace

TemplateCapabilities learn_capabilities(const chat::Chat& chat, const std::string& source) {
  const Message system{"system", "probe_rule"};
  const Message user{"user", "probe_question"};
  TemplateCapabilities habits{chat.abilities()};
  const std::vector<chat::Tool> tools{{"probe", "A tool.", R"({"type": "object", "properties": {}})"}};
  const auto writes = [&](const Messages& messages) {
    return writes_whole(chat, {messages}) || writes_whole(chat, {messages, tools});
  };
  if (!writes({user})) {
    // If the template refuses the message, this throws the template's own error.
    std::ignore = chat.apply({{user}});
    throw InputError("it leaves the user's message out of the prompt");
  }
  habits.writes_without_tools = writes_whole(chat, {{user}});
  habits.has_system_turn = writes({system, user});
  habits.has_later_system_turns =
      writes({system, {"system", "probe_second"}, user, {"assistant"}, {"system", "probe_later"}, user});
  const auto takes_id = [&](const std::string& id) {
    return writes({user,
                   {.role = "assistant", .calls = {{id, "probe", "{}"}}},
                   {.role = "tool", .name = "probe", .call_id = id}});
  };
  if (source.find("<|tool_call_begin|>") != std::string::npos) habits.ids = TemplateCapabilities::Ids::kNamed;
  if (takes_id("call00000") && !takes_id("call_with_a_long_id"))
    habits.ids = TemplateCapabilities::Ids::kNineCharacters;
  habits.python = python_spellings_of(chat, tools);
  return habits;
}

void simplify_tools(chat::ChatInput& input) {
  for (chat::Tool& tool : input.tools) {
    const Json schema = Json::parse(tool.parameters);
    Json simple = {{"type", "object"}, {"properties", Json::object()}, {"required", Json::array()}};
    for (const auto& [name, property] : grammar::member(schema, "properties").items()) {
      const Json& type = grammar::member(property, "type");
      const Json& description = grammar::member(property, "description");
      const bool is_scalar = type == "integer" || type == "number" || type == "boolean";
      simple["properties"][name] = {{"type", is_scalar ? type : "string"},
                                    {"description", description.is_string() ? description : ""}};
      const Json& required = grammar::member(schema, "required");
      if (std::find(required.begin(), required.end(), name) != required.end())
        simple["required"].push_back(name);
    }
    tool.description =
        paragraphs(tool.description, "The exact schema of its arguments is: " + spaced_json(schema));
    tool.parameters = dump_json(simple);
  }
}

void alternate_turns(chat::ChatInput& input, bool with_calls) {
  Messages turns;
  if (!with_calls) input.messages = with_calls_as_text(std::move(input.messages));
  for (Message& message : with_fewer_system_turns(std::move(input.messages), true)) {
    const std::string before = turns.empty() ? "system" : turns.back().role;
    if (before == "system" && message.role == "assistant") turns.push_back({"user", "Go on."});
    if (before == "tool" && message.role == "user") turns.push_back({"assistant", "I have the results."});
    if (turns.empty() || before != message.role || before == "tool" || !turns.back().calls.empty()) {
      turns.push_back(std::move(message));
    } else {
      turns.back().content = paragraphs(turns.back().content, message.content);
      turns.back().calls = std::move(message.calls);
    }
  }
  if (turns.back().role != "user" && turns.back().role != "tool" && !input.continues)
    turns.push_back({"user", "Go on."});
  input.messages = std::move(turns);
}

void suit_to_capabilities(chat::ChatInput& input, const TemplateCapabilities& habits) {
  Messages& messages = input.messages;
  const chat::Chat::Abilities& abilities = habits.abilities;
  if (!input.tools.empty() && !abilities.lists_tools) describe_tools(input, !abilities.writes_calls);
  if (!abilities.writes_calls) messages = with_calls_as_text(std::move(messages));
  if (!abilities.several_calls) messages = with_single_calls(std::move(messages));
  label_calls(messages, habits.ids);
  if (!habits.has_later_system_turns)
    messages = with_fewer_system_turns(std::move(messages), habits.has_system_turn);
}

}  // namespace millrace::text
