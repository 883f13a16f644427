#include "base/units.h"

#include <algorithm>
#include <span>

#include "base/error.h"
#include "base/text.h"

namespace millrace {
namespace {

struct Unit {
  std::string_view name;
  double factor;
};

constexpr Unit kSizes[] = {{"b", 1},        {"kb", 1e3},     {"mb", 1e6},     {"gb", 1e9},    {"tb", 1e12},
                           {"kib", 0x1p10}, {"mib", 0x1p20}, {"gib", 0x1p30}, {"tib", 0x1p40}};
constexpr Unit kRates[] = {{"bit/s", 0.125},  {"kbit/s", 125}, {"mbit/s", 125e3}, {"gbit/s", 125e6},
                           {"tbit/s", 125e9}, {"bps", 0.125},  {"kbps", 125},     {"mbps", 125e3},
                           {"gbps", 125e6},   {"b/s", 1},      {"kb/s", 1e3},     {"mb/s", 1e6},
                           {"gb/s", 1e9},     {"tb/s", 1e12},  {"kib/s", 0x1p10}, {"mib/s", 0x1p20},
                           {"gib/s", 0x1p30}};
constexpr Unit kTimes[] = {{"ns", 1e-9}, {"us", 1e-6}, {"µs", 1e-6}, {"ms", 1e-3}, {"s", 1},
                           {"sec", 1},   {"m", 60},    {"min", 60},  {"h", 3600},  {"d", 86400}};

double parse(std::string_view text, std::string_view place, std::span<const Unit> units,
             std::string_view example) {
  text = trim(text);
  const std::size_t digits = std::min(text.find_first_not_of("0123456789.+-eE"), text.size());
  const auto number = parse_number(text.substr(0, digits));
  if (!number || *number < 0) {
    throw InputError("{}: \"{}\" is not an amount of zero or more, such as {}", place, text, example);
  }
  const std::string name = lower(trim(text.substr(digits)));
  if (name.empty()) throw InputError("{}: \"{}\" needs a unit, as in {}", place, text, example);
  const auto unit = std::ranges::find(units, name, &Unit::name);
  if (unit == units.end())
    throw InputError("{}: \"{}\" has an unknown unit; write it like {}", place, text, example);
  if (*number * unit->factor > 1e18) throw InputError("{}: \"{}\" is too large", place, text);
  return *number * unit->factor;
}

}  // namespace

std::uint64_t parse_bytes(std::string_view text, std::string_view place) {
  return static_cast<std::uint64_t>(parse(text, place, kSizes, "8GB"));
}

double parse_bytes_per_s(std::string_view text, std::string_view place) {
  // Gb/s is bits to a network engineer and bytes to someone who types loosely: a factor of eight.
  if (trim(text).ends_with("b/s") || trim(text).ends_with("Bps")) {
    throw InputError("{}: \"{}\" could mean bits or bytes; write it like 10Gbit/s or 10GB/s", place, text);
  }
  return parse(text, place, kRates, "10Gbit/s");
}

double parse_seconds(std::string_view text, std::string_view place) {
  return parse(text, place, kTimes, "50ms");
}

std::string format_bytes(double bytes) {
  for (const char* unit : {"B", "kB", "MB", "GB"}) {
    if (bytes < 999.5) return std::format("{:.3g} {}", bytes, unit);
    bytes /= 1000;
  }
  return std::format("{:.2f} TB", bytes);
}

std::string format_seconds(double seconds) {
  if (seconds < 0.9995e-3) return std::format("{:.3g} µs", seconds * 1e6);
  if (seconds < 0.9995) return std::format("{:.3g} ms", seconds * 1e3);
  return seconds < 100 ? std::format("{:.3g} s", seconds) : std::format("{:.0f} s", seconds);
}

}  // namespace millrace
