#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace millrace::model {

// Numbered as in a GGUF file.
enum class ValueType : std::uint32_t {
  kU8,
  kI8,
  kU16,
  kI16,
  kU32,
  kI32,
  kF32,
  kBool,
  kText,
  kList,
  kU64,
  kI64,
  kF64
};

// The bytes that one value takes; 0 for text, lists and unknown types.
std::size_t size_of(ValueType type);

struct Value {
  ValueType type = ValueType::kU8;  // For a list, this is the type of the items.
  bool list = false;
  std::uint64_t count = 1;
  std::string bytes;  // The items as a file holds them. Each text follows its 64-bit length.
};

// Appends a number or a text as a GGUF file holds it.
template <typename Number>
void append_number(std::string& bytes, Number number) {
  bytes.append(reinterpret_cast<const char*>(&number), sizeof number);
}
void append_text(std::string& bytes, std::string_view text);

// The keys and values of a GGUF file. A value of the wrong type, or an absent one without a fallback, throws
// InputError naming the file and the key.
class Metadata {
 public:
  explicit Metadata(std::string file = {}) : file_(std::move(file)) {}

  [[nodiscard]] const std::string& file() const { return file_; }
  [[nodiscard]] const std::map<std::string, Value>& values() const { return values_; }
  [[nodiscard]] bool has(const std::string& key) const { return values_.contains(key); }
  // The value, which must have just this type.
  [[nodiscard]] const Value& value(const std::string& key, ValueType type, bool list) const;

  [[nodiscard]] int integer(const std::string& key, std::optional<int> fallback = {}) const;
  [[nodiscard]] float number(const std::string& key, std::optional<float> fallback = {}) const;
  [[nodiscard]] bool flag(const std::string& key, bool fallback) const;
  [[nodiscard]] std::string text(const std::string& key, std::optional<std::string_view> fallback = {}) const;
  [[nodiscard]] std::vector<std::string_view> texts(const std::string& key) const;
  [[nodiscard]] std::vector<std::int32_t> integers(const std::string& key) const;
  [[nodiscard]] std::vector<float> numbers(const std::string& key) const;
  [[nodiscard]] std::vector<std::uint64_t> sizes(const std::string& key) const;

  void set(const std::string& key, Value value) { values_[key] = std::move(value); }
  void set_integer(const std::string& key, int integer);
  void set_number(const std::string& key, float number);
  void set_flag(const std::string& key, bool flag);
  void set_text(const std::string& key, std::string_view text);
  void set_texts(const std::string& key, const std::vector<std::string>& texts);
  void set_integers(const std::string& key, const std::vector<std::int32_t>& integers);
  void set_numbers(const std::string& key, const std::vector<float>& numbers);
  void set_sizes(const std::string& key, const std::vector<std::uint64_t>& sizes);

  // Throws InputError: "<file>: <key> <complaint>".
  [[noreturn]] void refuse(std::string_view key, std::string_view complaint) const;

 private:
  [[nodiscard]] const Value& value(const std::string& key) const;
  [[nodiscard]] double scalar(const std::string& key) const;

  std::string file_;
  std::map<std::string, Value> values_;
};

}  // namespace millrace::model
