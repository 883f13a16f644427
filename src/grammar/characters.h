#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace millrace::grammar {

// To a grammar, each of a model's markers is one character of Unicode's last plane, which is for private use.
inline constexpr char32_t kFirstMarker = 0x100000;
inline constexpr char32_t kLastCharacter = 0x10ffff;

// A set of characters, as ranges that include both their ends.
using Characters = std::vector<std::pair<char32_t, char32_t>>;

// These functions return ranges that are sorted and do not touch.
Characters tidied(Characters characters);
Characters all_but(const Characters& characters);
Characters common_to(const Characters& a, const Characters& b);

Characters text_characters();  // Returns every character except surrogates and markers.
Characters text_and(const Characters& markers);
// Returns the characters of a Unicode general category such as "Lu", or of all categories whose names begin
// with `name`. The set is empty if there is no such category.
Characters category(std::string_view name);

std::u32string decoded(std::string_view utf8);
std::string encoded(std::u32string_view text);

}  // namespace millrace::grammar
