#pragma once

#include <nlohmann/json_fwd.hpp>

#include <optional>
#include <string>
#include <string_view>

namespace millrace {

// Keeps keys in the order written. Sources that use values include <nlohmann/json.hpp>.
using Json = nlohmann::ordered_json;

inline constexpr int kMaxJsonDepth = 64;

// Throws InputError naming `source`, the line and the cause; nesting past kMaxJsonDepth is refused.
Json parse_json(std::string_view text, std::string_view source);

// parse_json for what a client sends. It bounds the number of values, and the members of one object, each of
// which is looked up among the others as it is read. Half of a surrogate pair becomes U+FFFD.
Json parse_request_json(std::string_view text, std::string_view source);

// Parses within the limits of parse_request_json(), but returns nothing instead of throwing. Half of a
// surrogate pair is not repaired.
std::optional<Json> try_parse_json(std::string_view text);

// Never throws: bytes that are not UTF-8 become U+FFFD. A negative indent writes one line.
std::string dump_json(const Json& value, int indent = -1);

}  // namespace millrace
