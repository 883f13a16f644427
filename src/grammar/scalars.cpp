#include "grammar/scalars.h"

#include <nlohmann/json.hpp>

#include <array>
#include <cfloat>
#include <charconv>
#include <cmath>
#include <format>

#include "grammar/pattern.h"

namespace millrace::grammar {
namespace {

constexpr std::u32string_view kNumberCharacters = U"-.0123456789";

int sign_of(std::ptrdiff_t difference) { return difference == 0 ? 0 : difference > 0 ? 1 : -1; }

// A number's digits, compared with a bound's as they come.
class DigitComparison {
 public:
  struct Progress {
    bool negative = false;
    bool in_fraction = false;
    int digits = 0;
    int order = 0;  // How the magnitude so far compares with the bound's: -1, 0 or 1.

    auto operator<=>(const Progress&) const = default;
  };

  explicit DigitComparison(std::string_view bound) : negative_(bound.starts_with('-')) {
    bound.remove_prefix(negative_ ? 1 : 0);
    whole_ = bound.substr(0, bound.find('.'));
    fraction_ = bound.substr(std::min(whole_.size() + 1, bound.size()));
    negative_ &= bound != "0";
  }

  [[nodiscard]] Progress after(Progress now, char32_t c) const {
    if (c == '-') return {.negative = true};
    if (c == '.') return now.in_fraction ? now : Progress{now.negative, true, 0, order_of_wholes(now)};
    const std::string& digits = now.in_fraction ? fraction_ : whole_;
    const char expected = now.digits < std::ssize(digits) ? digits[now.digits] : '0';
    if (now.order == 0) now.order = sign_of(static_cast<int>(c) - expected);
    now.digits = std::min(now.digits + 1, static_cast<int>(digits.size()) + 1);
    if (now.in_fraction && now.order != 0) now.digits = 0;
    return now;
  }

  // -1, 0 or 1 for a number below, at or above the bound.
  [[nodiscard]] int order(Progress end) const {
    if (!end.in_fraction) end = after(end, '.');
    const int magnitude = end.order == 0 && end.digits < std::ssize(fraction_) ? -1 : end.order;
    if (end.negative != negative_) return end.negative ? -1 : 1;
    return negative_ ? -magnitude : magnitude;
  }

 private:
  [[nodiscard]] int order_of_wholes(Progress now) const {
    return now.digits == std::ssize(whole_) ? now.order : sign_of(now.digits - std::ssize(whole_));
  }

  bool negative_;
  std::string whole_;
  std::string fraction_;
};

std::optional<std::string> format_pattern(const std::string& format) {
  const std::string year = R"((000[1-9]|00[1-9]\d|0[1-9]\d\d|[1-9]\d\d\d))";
  const std::string day =
      R"(((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31))";
  const std::string date =
      std::format(R"(({0}-{1}|(\d\d{2}|{2}00)-02-29))", year, day, "(0[48]|[2468][048]|[13579][26])");
  const std::string minute = R"(([01]\d|2[0-3]):[0-5]\d)";
  const std::string time = minute + R"(:[0-5]\d(\.\d{1,9})?(Z|[+-])" + minute + ")";
  const std::string clock = R"((T(?=\d)(\d+H)?(\d+M)?(\d+S)?))";
  const std::string octet = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
  const std::string label = "[A-Za-z0-9]([A-Za-z0-9-]*[A-Za-z0-9])?";
  const std::string word = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+";
  const std::string address = R"(([A-Za-z0-9._~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})*)";
  const std::string hex = "[0-9a-fA-F]";
  std::string ipv6 = std::format("({0}{{1,4}}:){{7}}{0}{{1,4}}|::({0}{{1,4}}(:{0}{{1,4}}){{0,6}})?", hex);
  for (int before = 1; before <= 7; ++before) {
    ipv6 += std::format("|({}{{1,4}}:){{{}}}:", hex, before);
    if (before < 7) ipv6 += std::format("({0}{{1,4}}(:{0}{{1,4}}){{0,{1}}})?", hex, 6 - before);
  }
  const auto uuid = [&](const std::string& version, const std::string& variant) {
    return std::format("{0}{{8}}-{0}{{4}}-{1}{0}{{3}}-{2}{0}{{3}}-{0}{{12}}", hex, version, variant);
  };
  if (format.size() == 5 && format.starts_with("uuid") && format[4] >= '1' && format[4] <= '8')
    return uuid(format.substr(4), "[89abAB]");
  const std::map<std::string, std::string> patterns = {
      {"date", date},
      {"time", time},
      {"date-time", date + "T" + time},
      {"duration", R"(P(\d+W|(?=.)(\d+Y)?(\d+M)?(\d+D)?)" + clock + "?)"},
      {"email", std::format(R"({0}(\.{0})*@{1}(\.{1})*)", word, label)},
      {"hostname", std::format(R"({0}(\.{0})*)", label)},
      {"ipv4", std::format(R"({0}(\.{0}){{3}})", octet)},
      {"ipv6", ipv6},
      {"uri", std::format("[A-Za-z][A-Za-z0-9+.-]*:{0}(#{0})?", address)},
      {"uuid", uuid(hex, hex)}};
  const auto found = patterns.find(format);
  return found == patterns.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace

std::string plain_decimal(const Json& number) {
  if (number.is_number_integer()) return number.dump();
  std::array<char, 400> text{};  // This is enough for the largest and the smallest double.
  return {text.data(),
          std::to_chars(text.begin(), text.end(), number.get<double>() + 0.0, std::chars_format::fixed).ptr};
}

const Automaton& plain_numbers(bool integers) {
  static const Automaton kIntegers = matching("^(0|-?[1-9][0-9]*)$");
  static const Automaton kDecimals = matching(R"(^(?!-[0.]*$)-?(0|[1-9][0-9]*)(\.[0-9]+)?$)");
  return integers ? kIntegers : kDecimals;
}

const Automaton& all_numbers() {
  static const Automaton kNumbers = matching(R"(^-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,3})?$)");
  return kNumbers;
}

Automaton numbers_beyond(const Json& bound, bool above, bool exclusive) {
  const DigitComparison exact(plain_decimal(bound));
  // Clients read fractions as doubles, which would round a number that is very near the bound onto it. A
  // bound past 64 bits has itself been rounded.
  const double value = bound.get<double>();
  const bool is_rounded = bound.is_number_float() && std::abs(value) >= 0x1p63;
  const bool steps_in = value != 0 && (exclusive || is_rounded);
  const DigitComparison rounded(
      plain_decimal(steps_in ? Json(std::nextafter(value, above ? DBL_MAX : -DBL_MAX)) : bound));
  const auto beyond = [&](const DigitComparison& comparison, bool strictly, bool wholes_pass) {
    using Progress = DigitComparison::Progress;
    return Automaton::explore(
        Progress(), kNumberCharacters, [&](Progress now, char32_t c) { return comparison.after(now, c); },
        [&](Progress end) {
          return (wholes_pass && !end.in_fraction) ||
                 comparison.order(end) * (above ? 1 : -1) >= (strictly ? 1 : 0);
        });
  };
  const Automaton numbers = beyond(exact, exclusive, false);
  return steps_in ? numbers & beyond(rounded, false, !is_rounded) : numbers;
}

Automaton multiples_of(int factor) {
  return Automaton::explore(
      0, U"-0123456789",
      [&](int rest, char32_t c) {
        return c == '-' ? rest : (rest * 10 + static_cast<int>(c - '0')) % factor;
      },
      [](int rest) { return rest == 0; });
}

std::optional<Automaton> strings_in_format(const std::string& format) {
  const std::optional<std::string> pattern = format_pattern(format);
  return pattern ? std::optional(matching("^(" + *pattern + ")$")) : std::nullopt;
}

}  // namespace millrace::grammar
