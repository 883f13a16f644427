#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace millrace {

// Each parser needs a unit in `text`, and throws InputError without one. `place` (a flag, or a file and line)
// leads the error message.
std::uint64_t parse_bytes(std::string_view text, std::string_view place);  // 8GB, 512MiB
double parse_bytes_per_s(std::string_view text, std::string_view place);   // 10Gbit/s, 1Gbps, 125MB/s
double parse_seconds(std::string_view text, std::string_view place);       // 50ms, 10s, 2min
// Like parse_bytes(), for a size that may be a plain 0.
inline std::uint64_t parse_bytes_or_zero(std::string_view text, std::string_view place) {
  return text == "0" ? 0 : parse_bytes(text, place);
}

std::string format_bytes(double bytes);      // 1.53 GB
std::string format_seconds(double seconds);  // 12.5 ms

}  // namespace millrace
