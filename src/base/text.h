#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace millrace {

std::string_view trim(std::string_view text);
std::string lower(std::string_view text);  // ASCII letters only.
std::vector<std::string_view> split(std::string_view text, char separator);
std::string join(const std::vector<std::string>& parts, std::string_view separator);

// Quotes `text` as one word for a POSIX shell.
std::string shell_quoted(std::string_view text);

// Escapes `text` for use in a URL. Slashes stay only if `keep_slashes` is set.
std::string percent_encoded(std::string_view text, bool keep_slashes);
// Undoes the %XX escapes of a URL.
std::string percent_decoded(std::string_view text);

// `text` with control characters replaced, so that it cannot forge a log line or drive a terminal.
std::string printable(std::string_view text);

// A finite number that makes up the whole of `text`, apart from surrounding spaces.
std::optional<double> parse_number(std::string_view text);

// The candidate that takes the fewest edits to reach from `word`, ignoring case. Empty if there are none.
std::string nearest(std::string_view word, const std::vector<std::string>& candidates);

}  // namespace millrace
