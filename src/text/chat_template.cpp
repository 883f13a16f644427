#include "text/chat_template.h"

#include <nlohmann/json.hpp>

#include "base/error.h"

namespace millrace::text {
namespace {

constexpr std::string_view kProbeTools =
    R"([{"type": "function", "function": {"name": "offered_tool", "description": "A tool.",
         "parameters": {"type": "object", "properties": {"x": {"type": "integer", "description": "A number."}}}}}])";
constexpr std::string_view kProbeCall =
    R"({"role": "assistant", "content": "", "tool_calls": [{"id": "abcdefghi", "type": "function",
        "function": {"name": "called_tool", "arguments": {"x": 1}}}]})";

Json message(std::string_view role, std::string_view content) {
  return {{"role", role}, {"content", content}};
}

std::string spaced_json(const Json& value) { return jinja::to_json(jinja::from_json(value)); }

// The conversation with its tools, calls and results written into plain system, user and assistant turns.
Json spell_out_tools(const Json& messages, const Json& tools) {
  Json turns = Json::array();
  bool after_result = false;
  for (const Json& turn : messages) {
    std::string content = turn.value("content", "");
    const bool result = turn["role"] == "tool";
    if (result) content = "<tool_response>\n" + content + "\n</tool_response>";
    for (const Json& call : turn.value("tool_calls", Json::array())) {
      content += std::format("{}<tool_call>\n{}\n</tool_call>", content.empty() ? "" : "\n",
                             spaced_json(call["function"]));
    }
    if (result && after_result) {
      turns.back()["content"].get_ref<std::string&>() += "\n" + content;
    } else {
      turns.push_back(message(result ? "user" : turn["role"].get<std::string>(), content));
    }
    after_result = result;
  }
  if (tools.empty()) return turns;

  std::string guide = "These functions are available:\n";
  for (const Json& tool : tools) guide += spaced_json(tool["function"]) + "\n";
  guide +=
      "\nTo call one, answer in this form:\n<tool_call>\n{\"name\": \"...\", \"arguments\": "
      "{...}}\n</tool_call>";
  if (turns[0]["role"] == "system") {
    turns[0]["content"].get_ref<std::string&>() += "\n\n" + guide;
  } else {
    turns.insert(turns.begin(), message("system", guide));
  }
  return turns;
}

}  // namespace

ChatTemplate::ChatTemplate(ChatFormat format)
    : format_(std::move(format)), template_(format_.source, format_.name) {
  const std::string prompt = run(Json::array({message("user", "probe_question")}), nullptr, nullptr);
  if (prompt.find("probe_question") == std::string::npos)
    throw InputError("{} leaves the user's message out of the prompt", format_.name);
  learn_tool_syntax();
}

// The template is shown a tool and a call, and what it writes tells how the model was trained.
void ChatTemplate::learn_tool_syntax() {
  const Json tools = parse_json(kProbeTools, "probe");
  Json messages = Json::array({message("user", "Hello")});
  try {
    knows_tools_ = run(messages, tools, nullptr).find("offered_tool") != std::string::npos;
    if (knows_tools_) {
      messages.push_back(parse_json(kProbeCall, "probe"));
      tool_syntax_ = find_tool_syntax(run(messages, tools, nullptr), "called_tool");
    }
  } catch (const InputError&) {
    tool_syntax_.reset();  // The template refuses tools or calls.
  }
  if (!knows_tools_) tool_syntax_ = kTaggedCalls;
}

std::string ChatTemplate::render(const Json& messages, const Json& tools, const Json& variables) const {
  if (knows_tools_) return run(messages, tools, variables);
  return run(spell_out_tools(messages, tools), nullptr, variables);
}

std::string ChatTemplate::run(const Json& messages, const Json& tools, const Json& variables) const {
  jinja::Dict names;
  names.set("bos_token", format_.bos_token);
  names.set("eos_token", format_.eos_token);
  names.set("add_generation_prompt", true);
  names.set("documents", nullptr);
  for (const auto& [name, value] : variables.items()) names.set(name, jinja::from_json(value));
  names.set("messages", jinja::from_json(messages));
  names.set("tools", jinja::from_json(tools));
  return template_.render(std::move(names));
}

}  // namespace millrace::text
