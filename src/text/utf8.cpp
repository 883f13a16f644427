#include "text/utf8.h"

#include <algorithm>

namespace millrace::text {
namespace {

// The UTF-8 sequence at the start of some bytes.
struct Sequence {
  std::size_t length;  // How many bytes form a valid start of a character, or 1 if none do.
  bool whole;
  bool cut_short;
};

// Follows table 3-7 of the Unicode standard, which rules out surrogates and overlong forms.
Sequence first_sequence(std::string_view bytes) {
  const auto lead = static_cast<unsigned char>(bytes[0]);
  if (lead < 0x80) return {1, true, false};
  if (lead < 0xC2 || lead > 0xF4) return {1, false, false};
  const std::size_t length = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  int low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  int high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  for (std::size_t i = 1; i < length; ++i) {
    if (i == bytes.size()) return {i, false, true};
    const auto next = static_cast<unsigned char>(bytes[i]);
    if (next < low || next > high) return {i, false, false};
    low = 0x80;
    high = 0xBF;
  }
  return {length, true, false};
}

}  // namespace

void take_characters(std::string& bytes, std::string& text, bool last) {
  std::string_view rest = bytes;
  while (!rest.empty()) {
    const Sequence next = first_sequence(rest);
    if (next.cut_short && !last) break;
    text += next.whole ? rest.substr(0, next.length) : "\xEF\xBF\xBD";
    rest.remove_prefix(next.length);
  }
  bytes.erase(0, bytes.size() - rest.size());
}

bool is_utf8(std::string_view bytes) {
  while (!bytes.empty()) {
    const Sequence next = first_sequence(bytes);
    if (!next.whole) return false;
    bytes.remove_prefix(next.length);
  }
  return true;
}

std::size_t count_characters(std::string_view text) {
  return std::ranges::count_if(text, [](char c) { return (c & 0xC0) != 0x80; });
}

void append_escaped(std::string& json, std::string_view text) {
  constexpr std::string_view kNamed = "\"\\\n\r\t\b\f";
  for (const char c : text) {
    if (static_cast<unsigned char>(c) >= 0x20 && c != '"' && c != '\\') {
      json += c;
    } else if (const auto named = kNamed.find(c); named != std::string_view::npos) {
      json += '\\';
      json += "\"\\nrtbf"[named];
    } else {
      json += c < 16 ? "\\u000" : "\\u001";
      json += "0123456789abcdef"[c & 15];
    }
  }
}

std::string json_string(std::string_view text) {
  std::string json = "\"";
  append_escaped(json, text);
  return json += '"';
}

}  // namespace millrace::text
