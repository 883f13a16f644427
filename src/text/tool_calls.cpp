#include "text/tool_calls.h"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "base/error.h"
#include "base/json.h"
#include "text/detokenizer.h"

namespace millrace::text {
namespace {

constexpr std::string_view kSpaces = " \n\r\t";

// The length of `text` without the spaces at its end.
std::size_t trimmed_length(std::string_view text) { return text.find_last_not_of(kSpaces) + 1; }

}  // namespace

std::optional<ToolSyntax> find_tool_syntax(std::string_view prompt, std::string_view name) {
  std::string dense(prompt);
  std::erase_if(dense, [](char c) { return kSpaces.find(c) != std::string_view::npos; });
  for (const ToolSyntax& syntax : {kTaggedCalls, kListedCalls, kBareCalls}) {
    const std::string call = std::format(R"({}{}{{"name":"{}","{}":)", syntax.opener,
                                         syntax.listed ? "[" : "", name, syntax.arguments_key);
    if (dense.find(call) != std::string::npos) return syntax;
  }
  return std::nullopt;
}

ToolCallParser::ToolCallParser(ToolSyntax syntax, std::vector<std::string> names)
    : syntax_(syntax), names_(std::move(names)) {}

void ToolCallParser::push(std::string_view more, std::string& text, std::vector<ToolCall>& calls) {
  held_ += more;
  for (bool changed = true; changed;) {
    switch (state_) {
      case State::kText:
        changed = read_text(text);
        break;
      case State::kCall:
        changed = read_call(text, calls);
        break;
      case State::kAfterCall:
        changed = read_closer();
        break;
      case State::kOnlyText:
        return finish(text);
    }
  }
}

void ToolCallParser::finish(std::string& text) {
  if (state_ != State::kAfterCall) text += held_;
  held_.clear();
}

bool ToolCallParser::read_text(std::string& text) {
  const std::size_t opener = held_.find(syntax_.opener);
  const bool found = opener != std::string::npos;
  const std::size_t before = found ? opener : held_.size() - partial_match(held_, syntax_.opener);
  // Spaces before a call belong to it.
  const std::size_t certain = trimmed_length(std::string_view(held_).substr(0, before));
  text.append(held_, 0, certain);
  held_.erase(0, certain);
  if (!found) return false;
  json_begin_ = scanned_ = opener - certain + syntax_.opener.size();
  depth_ = 0;
  in_string_ = false;
  state_ = State::kCall;
  return true;
}

bool ToolCallParser::read_call(std::string& text, std::vector<ToolCall>& calls) {
  while (scanned_ < held_.size()) {
    const char c = held_[scanned_++];
    if (in_string_) {
      if (c == '\\') ++scanned_;
      in_string_ = c != '"';
    } else if (c == '{' || (c == '[' && (depth_ > 0 || syntax_.listed))) {
      ++depth_;
    } else if (depth_ == 0) {
      if (kSpaces.find(c) == std::string_view::npos) return give_up(text);
    } else if (c == '"') {
      in_string_ = true;
    } else if ((c == '}' || c == ']') && --depth_ == 0) {
      if (!parse_calls(std::string_view(held_).substr(json_begin_, scanned_ - json_begin_), calls))
        return give_up(text);
      held_.erase(0, scanned_);
      state_ = State::kAfterCall;
      return true;
    }
  }
  return false;
}

bool ToolCallParser::read_closer() {
  for (;;) {
    held_.erase(0, held_.find_first_not_of(" \n\r\t;"));
    if (syntax_.closer.empty() || !held_.starts_with(syntax_.closer)) break;
    held_.erase(0, syntax_.closer.size());
  }
  if (syntax_.closer.starts_with(held_)) return false;
  state_ = State::kText;
  return true;
}

bool ToolCallParser::give_up(std::string& text) {
  text.append(held_, 0, json_begin_);
  held_.erase(0, json_begin_);
  state_ = syntax_.opener.empty() ? State::kOnlyText : State::kText;
  return true;
}

bool ToolCallParser::parse_calls(std::string_view json, std::vector<ToolCall>& calls) const {
  Json written;
  try {
    written = parse_json(json, "tool call");
  } catch (const InputError&) {
    return false;
  }
  if (written.is_object()) written = Json::array({std::move(written)});
  std::vector<ToolCall> found;
  for (const Json& call : written) {
    if (!call.contains("name") || !call["name"].is_string()) return false;
    auto name = call["name"].get<std::string>();
    const Json arguments = call.value("arguments", call.value("parameters", Json::object()));
    if (std::ranges::find(names_, name) == names_.end() || !arguments.is_object()) return false;
    found.push_back({std::move(name), dump_json(arguments)});
  }
  calls.insert(calls.end(), found.begin(), found.end());
  return !found.empty();
}

}  // namespace millrace::text
