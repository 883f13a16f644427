#include "base/json.h"

#include <nlohmann/json.hpp>

#include "base/error.h"

namespace millrace {
namespace {

// Copying and printing a value recurse, so depth is checked before one is built.
bool nests_too_deep(std::string_view text) {
  int depth = 0;
  bool in_string = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (in_string) {
      if (c == '\\') ++i;
      in_string = c != '"';
    } else if (c == '"') {
      in_string = true;
    } else if (c == '[' || c == '{') {
      if (++depth > kMaxJsonDepth) return true;
    } else if (c == ']' || c == '}') {
      --depth;
    }
  }
  return false;
}

constexpr int kMaxMembers = 2048;

bool has_crowded_object(std::string_view text) {
  std::vector<int> members = {0};
  for (std::size_t i = 0; i < text.size() && members.size() <= kMaxJsonDepth + 1; ++i) {
    if (text[i] == '"') {
      for (++i; i < text.size() && text[i] != '"'; ++i) i += text[i] == '\\' ? 1 : 0;
    } else if (text[i] == '{') {
      members.push_back(0);
    } else if (text[i] == '}' && members.size() > 1) {
      members.pop_back();
    } else if (text[i] == ':' && ++members.back() > kMaxMembers) {
      return true;
    }
  }
  return false;
}

}  // namespace

Json parse_json(std::string_view text, std::string_view source) {
  if (nests_too_deep(text))
    throw InputError("{}: JSON is nested deeper than {} levels", source, kMaxJsonDepth);
  try {
    return Json::parse(text);
  } catch (const Json::exception& error) {
    std::string_view cause = error.what();
    cause.remove_prefix(cause.find("] ") + 2);  // The library's own error id.
    throw InputError("{}: not valid JSON: {}", source, cause.substr(0, 200));
  }
}

Json parse_request_json(std::string_view text, std::string_view source) {
  if (has_crowded_object(text))
    throw InputError("{}: an object has more than {} members", source, kMaxMembers);
  return parse_json(text, source);
}

std::optional<Json> try_parse_json(std::string_view text) {
  if (has_crowded_object(text) || nests_too_deep(text)) return std::nullopt;
  Json value = Json::parse(text, nullptr, false);
  return value.is_discarded() ? std::nullopt : std::optional<Json>(std::in_place, std::move(value));
}

std::string dump_json(const Json& value, int indent) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

}  // namespace millrace
