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
constexpr int kMaxValues = 4'000'000;

// What makes a text too costly to parse, if anything.
std::optional<std::string> excess_of(std::string_view text) {
  std::vector<int> members = {0};
  int values = 0;
  for (std::size_t i = 0; i < text.size() && members.size() <= kMaxJsonDepth + 1; ++i) {
    if (text[i] == '"') {
      for (++i; i < text.size() && text[i] != '"'; ++i) i += text[i] == '\\' ? 1 : 0;
    } else if (text[i] == '{') {
      members.push_back(0);
    } else if (text[i] == '}' && members.size() > 1) {
      members.pop_back();
    } else if (text[i] == ':' && ++members.back() > kMaxMembers) {
      return std::format("an object has more than {} members", kMaxMembers);
    } else if (std::string_view(",:]}").find(text[i]) != std::string_view::npos && ++values > kMaxValues) {
      return std::format("it has more than {} values", kMaxValues);
    }
  }
  return std::nullopt;
}

// JavaScript and Python write half of a surrogate pair where they have cut a string inside an emoji. Gives
// the places of such escapes.
std::vector<std::size_t> lone_surrogates(std::string_view text) {
  const auto is_half = [&](std::size_t at, std::string_view digits) {
    const std::string_view escape = text.substr(std::min(at, text.size()), 6);
    return escape.size() == 6 && escape[0] == '\\' && escape[1] == 'u' &&
           (escape[2] == 'd' || escape[2] == 'D') && digits.find(escape[3]) != std::string_view::npos;
  };
  constexpr std::string_view kHigh = "89abAB";
  constexpr std::string_view kLow = "cdefCDEF";
  std::vector<std::size_t> places;
  for (std::size_t at = 0; (at = text.find('\\', at)) != std::string_view::npos; at += 2) {
    if (is_half(at, kHigh) && is_half(at + 6, kLow)) {
      at += 6;
    } else if (is_half(at, kHigh) || is_half(at, kLow)) {
      places.push_back(at);
    }
  }
  return places;
}

}  // namespace

Json parse_json(std::string_view text, std::string_view source) {
  if (nests_too_deep(text))
    throw InputError("{}: JSON is nested deeper than {} levels", source, kMaxJsonDepth);
  try {
    return Json::parse(text);
  } catch (const Json::exception& error) {
    std::string_view cause = error.what();
    cause.remove_prefix(cause.find("] ") + 2);  // Drops the library's own error id.
    throw InputError("{}: not valid JSON: {}", source, cause.substr(0, 200));
  }
}

Json parse_request_json(std::string_view text, std::string_view source) {
  if (const std::optional<std::string> excess = excess_of(text)) throw InputError("{}: {}", source, *excess);
  const std::vector<std::size_t> halves = lone_surrogates(text);
  if (halves.empty()) return parse_json(text, source);
  std::string mended(text);
  for (const std::size_t at : halves) mended.replace(at + 2, 4, "fffd");
  return parse_json(mended, source);
}

std::optional<Json> try_parse_json(std::string_view text) {
  if (excess_of(text) || nests_too_deep(text)) return std::nullopt;
  Json value = Json::parse(text, nullptr, false);
  return value.is_discarded() ? std::nullopt : std::optional<Json>(std::in_place, std::move(value));
}

std::string dump_json(const Json& value, int indent) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

}  // namespace millrace
