#include "text/jinja/value.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <cmath>

#include "base/error.h"
#include "text/utf8.h"

namespace millrace::text::jinja {
namespace {

constexpr int kMaxDepth = 2 * kMaxJsonDepth;

std::string float_text(double number) {
  const double size = std::abs(number);
  if (size != 0 && (size < 1e-4 || size >= 1e16)) return std::format("{}", number);
  std::array<char, 64> digits{};
  std::string text(digits.data(),
                   std::to_chars(digits.data(), &digits.back(), number, std::chars_format::fixed).ptr);
  return text.find('.') == std::string::npos ? text + ".0" : text;
}

std::string repr(const Value& value) {
  if (!value.is_string()) return to_text(value);
  const std::string& text = value.string();
  const bool apostrophes_only = text.find('\'') != std::string::npos && text.find('"') == std::string::npos;
  const char quote = apostrophes_only ? '"' : '\'';
  std::string out(1, quote);
  for (const char c : text) {
    if (c == quote || c == '\\') out += '\\';
    out += c == '\n' ? "\\n" : c == '\t' ? "\\t" : c == '\r' ? "\\r" : std::string(1, c);
  }
  return out += quote;
}

void write_json(const Value& value, const JsonStyle& style, int level, std::string& out) {
  if (value.is_string()) return append(out, json_string(value.string()));
  if (value.is_none()) return append(out, "null");
  if (value.is_bool()) return append(out, value.truthy() ? "true" : "false");
  if (value.is_number()) return append(out, to_text(value));

  bool first = true;
  const auto new_line = [&](int depth) {
    if (style.indent >= 0)
      append(out, "\n" + std::string(static_cast<std::size_t>(style.indent) * depth, ' '));
  };
  const auto separate = [&] {
    if (!std::exchange(first, false)) out += style.item_separator;
    new_line(level + 1);
  };
  out += value.is_list() ? '[' : '{';
  if (value.is_list()) {
    for (const Value& item : value.list()) {
      separate();
      write_json(item, style, level + 1, out);
    }
  } else {
    auto items = value.dict().items;
    if (style.sort_keys) std::ranges::sort(items, {}, &std::pair<std::string, Value>::first);
    for (const auto& [key, item] : items) {
      separate();
      out += json_string(key) + style.key_separator;
      write_json(item, style, level + 1, out);
    }
  }
  if (!first) new_line(level);
  out += value.is_list() ? ']' : '}';
}

}  // namespace

Value::Value(std::string text) : data_(std::make_shared<const std::string>(std::move(text))) {}

Value::Value(List list) {
  if (list.size() > kMaxListItems) throw InputError("a list has more than {} items", kMaxListItems);
  for (const Value& item : list) contain(item);
  data_ = std::make_shared<const List>(std::move(list));
}

Value::Value(Dict dict) {
  for (const auto& [key, item] : dict.items) contain(item);
  data_ = std::make_shared<Dict>(std::move(dict));
}

Value Value::callable(Function function) {
  Value value;
  value.data_ = std::make_shared<const Function>(std::move(function));
  return value;
}

void Value::contain(const Value& item) {
  if (item.is_dict() && item.dict().is_namespace)
    throw InputError("a namespace cannot be put inside a value");
  depth_ = std::max(depth_, item.depth_ + 1);
  if (depth_ > kMaxDepth) throw InputError("a value is nested deeper than {} levels", kMaxDepth);
}

void Value::wrong_type(std::string_view wanted) const {
  throw InputError("expected {}, not {}", wanted, type_name());
}

std::string_view Value::type_name() const {
  constexpr std::array kNames = {"an undefined value", "none",   "a boolean", "an integer", "a float",
                                 "a string",           "a list", "a dict",    "a function"};
  return kNames[data_.index()];
}

std::int64_t Value::integer() const {
  if (is_bool()) return std::get<bool>(data_) ? 1 : 0;
  if (!is_integer()) wrong_type("an integer");
  return std::get<std::int64_t>(data_);
}

double Value::number() const {
  if (!is_number()) wrong_type("a number");
  return is_float() ? std::get<double>(data_) : static_cast<double>(integer());
}

const std::string& Value::string() const {
  if (!is_string()) wrong_type("a string");
  return *std::get<5>(data_);
}

const List& Value::list() const {
  if (!is_list()) wrong_type("a list");
  return *std::get<6>(data_);
}

Dict& Value::dict() const {
  if (!is_dict()) wrong_type("a dict");
  return *std::get<7>(data_);
}

const Function& Value::function() const {
  if (!is_function()) wrong_type("a function");
  return *std::get<8>(data_);
}

bool Value::truthy() const {
  if (is_number()) return number() != 0;
  if (is_string()) return !string().empty();
  if (is_list()) return !list().empty();
  if (is_dict()) return dict().is_namespace || !dict().items.empty();
  return is_function();
}

List Value::elements() const {
  List items;
  if (is_dict()) {
    for (const auto& [key, item] : dict().items) items.emplace_back(key);
  } else if (is_string()) {
    const std::string& text = string();
    if (text.size() > kMaxListItems) throw InputError("a string is too long to take apart");
    for (std::size_t begin = 0, end = 1; begin < text.size(); begin = end++) {
      while (end < text.size() && (text[end] & 0xC0) == 0x80) ++end;
      items.emplace_back(text.substr(begin, end - begin));
    }
  } else if (!is_undefined()) {
    items = list();
  }
  return items;
}

bool Value::operator==(const Value& other) const {
  if (is_number() && other.is_number()) return number() == other.number();
  if (data_ == other.data_) return true;
  if (data_.index() != other.data_.index()) return false;
  if (is_string()) return string() == other.string();
  if (is_list()) return list() == other.list();
  return is_dict() && dict().items.size() == other.dict().items.size() &&
         std::ranges::all_of(dict().items, [&](const auto& item) {
           const Value* twin = other.dict().find(item.first);
           return twin != nullptr && *twin == item.second;
         });
}

const Value* Dict::find(std::string_view key) const {
  for (const auto& [name, value] : items) {
    if (name == key) return &value;
  }
  return nullptr;
}

void Dict::set(std::string_view key, Value value) {
  const auto place = std::ranges::find(items, key, &std::pair<std::string, Value>::first);
  if (place == items.end()) {
    items.emplace_back(key, std::move(value));
  } else {
    place->second = std::move(value);
  }
}

Value Arguments::get(std::size_t position, std::string_view name, Value otherwise) const {
  if (position < positional.size()) return positional[position];
  if (const Value* value = named.find(name)) return *value;
  return otherwise;
}

Value from_json(const Json& json) {
  if (json.is_string()) return json.get<std::string>();
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_integer()) return json.get<std::int64_t>();
  if (json.is_number()) return json.get<double>();
  if (json.is_array()) {
    List list;
    for (const Json& item : json) list.push_back(from_json(item));
    return list;
  }
  if (!json.is_object()) return nullptr;
  Dict dict;
  for (const auto& [key, item] : json.items()) dict.items.emplace_back(key, from_json(item));
  return dict;
}

std::string to_json(const Value& value, const JsonStyle& style) {
  std::string out;
  write_json(value, style, 0, out);
  return out;
}

std::string to_text(const Value& value) {
  if (value.is_string()) return value.string();
  if (value.is_undefined()) return "";
  if (value.is_none()) return "None";
  if (value.is_bool()) return value.truthy() ? "True" : "False";
  if (value.is_integer()) return std::to_string(value.integer());
  if (value.is_float()) return float_text(value.number());
  std::string out;
  if (value.is_list()) {
    for (const Value& item : value.list()) append(out, (out.empty() ? "" : ", ") + repr(item));
    return "[" + out + "]";
  }
  for (const auto& [key, item] : value.dict().items)
    append(out, (out.empty() ? "" : ", ") + repr(key) + ": " + repr(item));
  return "{" + out + "}";
}

void append(std::string& text, std::string_view more) {
  if (text.size() + more.size() > kMaxStringBytes)
    throw InputError("a string grew past {} bytes", kMaxStringBytes);
  text += more;
}

}  // namespace millrace::text::jinja
