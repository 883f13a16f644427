#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "base/json.h"

namespace millrace::text::jinja {

class Value;
struct Arguments;
struct Dict;
using List = std::vector<Value>;
using Function = std::function<Value(const Arguments&)>;

inline constexpr std::size_t kMaxStringBytes = 64'000'000;
inline constexpr std::size_t kMaxListItems = 1'000'000;

// A Python value, or Jinja's undefined. Copies share what they hold. Misuse throws InputError.
class Value {
 public:
  Value() = default;
  Value(std::nullptr_t) : data_(nullptr) {}
  Value(bool flag) : data_(flag) {}
  Value(std::int64_t integer) : data_(integer) {}
  Value(double number) : data_(number) {}
  Value(const char* text) : Value(std::string(text)) {}
  Value(std::string text);
  Value(List list);
  Value(Dict dict);
  static Value callable(Function function);

  [[nodiscard]] bool is_undefined() const { return data_.index() == 0; }
  [[nodiscard]] bool is_none() const { return data_.index() == 1; }
  [[nodiscard]] bool is_bool() const { return data_.index() == 2; }
  [[nodiscard]] bool is_integer() const { return data_.index() == 3; }
  [[nodiscard]] bool is_float() const { return data_.index() == 4; }
  [[nodiscard]] bool is_string() const { return data_.index() == 5; }
  [[nodiscard]] bool is_list() const { return data_.index() == 6; }
  [[nodiscard]] bool is_dict() const { return data_.index() == 7; }
  [[nodiscard]] bool is_function() const { return data_.index() == 8; }
  [[nodiscard]] bool is_number() const { return is_bool() || is_integer() || is_float(); }

  [[nodiscard]] std::int64_t integer() const;
  [[nodiscard]] double number() const;
  [[nodiscard]] const std::string& string() const;
  [[nodiscard]] const List& list() const;
  [[nodiscard]] Dict& dict() const;
  [[nodiscard]] const Function& function() const;

  [[nodiscard]] bool truthy() const;
  [[nodiscard]] std::string_view type_name() const;
  // What a for loop visits: items, keys or characters.
  [[nodiscard]] List elements() const;
  // How deep lists and dicts nest in it. Construction bounds this, so that nothing overflows the stack.
  [[nodiscard]] int depth() const { return depth_; }

  bool operator==(const Value& other) const;

 private:
  [[noreturn]] void wrong_type(std::string_view wanted) const;
  void contain(const Value& item);

  std::variant<std::monostate, std::nullptr_t, bool, std::int64_t, double, std::shared_ptr<const std::string>,
               std::shared_ptr<const List>, std::shared_ptr<Dict>, std::shared_ptr<const Function>>
      data_;
  int depth_ = 0;
};

struct Dict {
  std::vector<std::pair<std::string, Value>> items;
  bool is_namespace = false;  // The one kind of value that can change; no other value may hold one.

  [[nodiscard]] const Value* find(std::string_view key) const;
  void set(std::string_view key, Value value);
};

struct Arguments {
  List positional;
  Dict named;

  [[nodiscard]] Value get(std::size_t position, std::string_view name = {}, Value otherwise = {}) const;
};

Value from_json(const Json& json);

struct JsonStyle {
  int indent = -1;
  bool sort_keys = false;
  std::string item_separator = ", ";
  std::string key_separator = ": ";
};

std::string to_json(const Value& value, const JsonStyle& style = {});  // As Python's json.dumps.
std::string to_text(const Value& value);                               // As Python's str.

// Throws InputError rather than let `text` pass kMaxStringBytes.
void append(std::string& text, std::string_view more);

}  // namespace millrace::text::jinja
