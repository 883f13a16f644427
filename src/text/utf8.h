#pragma once

#include <string>
#include <string_view>

namespace millrace::text {

// Moves the whole characters at the front of `bytes` to the end of `text`, with U+FFFD for what is not UTF-8.
// A character that more bytes could complete stays in `bytes`, unless `last` is set.
void take_characters(std::string& bytes, std::string& text, bool last);

bool is_utf8(std::string_view bytes);
std::size_t count_characters(std::string_view text);

// Appends UTF-8 `text` as it is written between the quotes of a JSON string.
void append_escaped(std::string& json, std::string_view text);
std::string json_string(std::string_view text);

}  // namespace millrace::text
