#include "model/metadata.h"

#include <array>
#include <bit>
#include <cmath>
#include <limits>

#include "base/error.h"
#include "base/text.h"

namespace millrace::model {
namespace {

static_assert(std::endian::native == std::endian::little, "GGUF's numbers are copied as they are");

constexpr std::array<std::string_view, 13> kTypeNames{"u8",   "i8",   "u16",  "i16", "u32", "i32", "f32",
                                                      "bool", "text", "list", "u64", "i64", "f64"};

template <typename Number>
Number first(std::string_view bytes) {
  Number number{};
  bytes.copy(reinterpret_cast<char*>(&number), sizeof number);
  return number;
}

template <typename Number>
std::vector<Number> all(const Value& value) {
  std::vector<Number> numbers(value.count);
  value.bytes.copy(reinterpret_cast<char*>(numbers.data()), value.bytes.size());
  return numbers;
}

template <typename Number>
Value single(ValueType type, Number number) {
  Value value{.type = type};
  append_number(value.bytes, number);
  return value;
}

template <typename Number>
Value list_of(ValueType type, const std::vector<Number>& numbers) {
  Value value{.type = type, .list = true, .count = numbers.size()};
  for (const Number number : numbers) append_number(value.bytes, number);
  return value;
}

}  // namespace

std::size_t size_of(ValueType type) {
  constexpr std::array<std::size_t, 13> kSizes{1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};
  return type <= ValueType::kF64 ? kSizes[static_cast<std::size_t>(type)] : 0;
}

void append_text(std::string& bytes, std::string_view text) {
  append_number<std::uint64_t>(bytes, text.size());
  bytes += text;
}

void Metadata::refuse(std::string_view key, std::string_view complaint) const {
  throw InputError("{}: {}", file_, printable(std::format("{} {}", key, complaint).substr(0, 400)));
}

const Value& Metadata::value(const std::string& key) const {
  const auto found = values_.find(key);
  if (found == values_.end()) refuse(key, "is missing");
  return found->second;
}

const Value& Metadata::value(const std::string& key, ValueType type, bool list) const {
  const Value& found = value(key);
  if (found.type != type || found.list != list) {
    refuse(key,
           std::format("must be {}{}", list ? "a list of " : "", kTypeNames[static_cast<std::size_t>(type)]));
  }
  return found;
}

double Metadata::scalar(const std::string& key) const {
  const Value& found = value(key);
  switch (found.list ? ValueType::kList : found.type) {
    case ValueType::kU8:
      return first<std::uint8_t>(found.bytes);
    case ValueType::kI8:
      return first<std::int8_t>(found.bytes);
    case ValueType::kU16:
      return first<std::uint16_t>(found.bytes);
    case ValueType::kI16:
      return first<std::int16_t>(found.bytes);
    case ValueType::kU32:
      return first<std::uint32_t>(found.bytes);
    case ValueType::kI32:
      return first<std::int32_t>(found.bytes);
    case ValueType::kF32:
      return first<float>(found.bytes);
    case ValueType::kU64:
      return static_cast<double>(first<std::uint64_t>(found.bytes));
    case ValueType::kI64:
      return static_cast<double>(first<std::int64_t>(found.bytes));
    case ValueType::kF64:
      return first<double>(found.bytes);
    default:
      refuse(key, "must be a single number");
  }
}

int Metadata::integer(const std::string& key, std::optional<int> fallback) const {
  if (fallback && !has(key)) return *fallback;
  const double number = scalar(key);
  if (number != std::floor(number) || std::abs(number) > std::numeric_limits<int>::max()) {
    refuse(key, "must be a whole number below 2^31");
  }
  return static_cast<int>(number);
}

float Metadata::number(const std::string& key, std::optional<float> fallback) const {
  return fallback && !has(key) ? *fallback : static_cast<float>(scalar(key));
}

bool Metadata::flag(const std::string& key, bool fallback) const {
  return has(key) ? value(key, ValueType::kBool, false).bytes[0] != 0 : fallback;
}

std::string Metadata::text(const std::string& key, std::optional<std::string_view> fallback) const {
  if (fallback && !has(key)) return std::string(*fallback);
  return value(key, ValueType::kText, false).bytes.substr(sizeof(std::uint64_t));
}

std::vector<std::string_view> Metadata::texts(const std::string& key) const {
  std::vector<std::string_view> texts;
  for (std::string_view rest = value(key, ValueType::kText, true).bytes; !rest.empty();) {
    texts.push_back(rest.substr(sizeof(std::uint64_t), first<std::uint64_t>(rest)));
    rest.remove_prefix(sizeof(std::uint64_t) + texts.back().size());
  }
  return texts;
}

std::vector<std::int32_t> Metadata::integers(const std::string& key) const {
  return all<std::int32_t>(value(key, ValueType::kI32, true));
}

std::vector<float> Metadata::numbers(const std::string& key) const {
  return all<float>(value(key, ValueType::kF32, true));
}

std::vector<std::uint64_t> Metadata::sizes(const std::string& key) const {
  return all<std::uint64_t>(value(key, ValueType::kU64, true));
}

void Metadata::set_integer(const std::string& key, int integer) {
  set(key, single(ValueType::kU32, integer));
}
void Metadata::set_number(const std::string& key, float number) { set(key, single(ValueType::kF32, number)); }
void Metadata::set_flag(const std::string& key, bool flag) { set(key, single(ValueType::kBool, flag)); }

void Metadata::set_text(const std::string& key, std::string_view text) {
  Value value{.type = ValueType::kText};
  append_text(value.bytes, text);
  set(key, std::move(value));
}

void Metadata::set_texts(const std::string& key, const std::vector<std::string>& texts) {
  Value value{.type = ValueType::kText, .list = true, .count = texts.size()};
  for (const std::string& text : texts) append_text(value.bytes, text);
  set(key, std::move(value));
}

void Metadata::set_integers(const std::string& key, const std::vector<std::int32_t>& integers) {
  set(key, list_of(ValueType::kI32, integers));
}

void Metadata::set_numbers(const std::string& key, const std::vector<float>& numbers) {
  set(key, list_of(ValueType::kF32, numbers));
}

void Metadata::set_sizes(const std::string& key, const std::vector<std::uint64_t>& sizes) {
  set(key, list_of(ValueType::kU64, sizes));
}

}  // namespace millrace::model
