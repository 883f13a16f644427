#include "text/jinja/operators.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"

namespace millrace::text::jinja {
namespace {

bool contains(const Value& whole, const Value& part) {
  if (whole.is_string()) return whole.string().find(part.string()) != std::string::npos;
  if (whole.is_dict()) return part.is_string() && whole.dict().find(part.string()) != nullptr;
  return !whole.is_undefined() && std::ranges::find(whole.list(), part) != whole.list().end();
}

bool less(const Value& left, const Value& right) {
  return left.is_string() ? left.string() < right.string() : left.number() < right.number();
}

Value concatenate(std::string text, std::string_view more) {
  append(text, more);
  return text;
}

Value arithmetic(std::string_view symbol, const Value& left, const Value& right) {
  const double a = left.number();
  const double b = right.number();
  if (b == 0 && (symbol == "/" || symbol == "//" || symbol == "%")) throw InputError("division by zero");
  if (symbol == "/") return a / b;
  const double result = symbol == "+"    ? a + b
                        : symbol == "-"  ? a - b
                        : symbol == "*"  ? a * b
                        : symbol == "**" ? std::pow(a, b)
                        : symbol == "//" ? std::floor(a / b)
                                         : a - b * std::floor(a / b);
  const bool exact = std::abs(result) < 0x1p53 && result == std::floor(result);
  if (left.is_float() || right.is_float() || !exact) return result;
  return static_cast<std::int64_t>(result);
}

}  // namespace

Value apply_operator(std::string_view symbol, const Value& left, const Value& right) {
  if (symbol == "==") return left == right;
  if (symbol == "!=") return left != right;
  if (symbol == "<") return less(left, right);
  if (symbol == ">") return less(right, left);
  if (symbol == "<=") return !less(right, left);
  if (symbol == ">=") return !less(left, right);
  if (symbol == "in") return contains(right, left);
  if (symbol == "not in") return !contains(right, left);
  if (symbol == "~") return concatenate(to_text(left), to_text(right));
  if (symbol == "+" && left.is_string()) return concatenate(left.string(), right.string());
  if (symbol == "+" && left.is_list()) {
    List both = left.list();
    both.insert(both.end(), right.list().begin(), right.list().end());
    return both;
  }
  if (symbol == "*" && left.is_string()) {
    std::string text;
    for (std::int64_t i = 0; i < right.integer() && left.truthy(); ++i) append(text, left.string());
    return text;
  }
  return arithmetic(symbol, left, right);
}

Value subscript(const Value& object, const Value& key) {
  if (object.is_undefined()) throw InputError("an undefined value has no '{}'", to_text(key));
  if (object.is_dict()) {
    const Value* value = object.dict().find(to_text(key));
    return value != nullptr ? *value : Value();
  }
  if (!key.is_integer()) return {};
  if (object.is_string()) return subscript(object.elements(), key);
  if (!object.is_list()) return {};
  const auto size = std::ssize(object.list());
  const std::int64_t index = key.integer() < 0 ? key.integer() + size : key.integer();
  return index >= 0 && index < size ? object.list()[index] : Value();
}

Value slice(const Value& object, const Value& start, const Value& stop, const Value& step) {
  if (object.is_string()) {
    std::string text;
    const Value characters = slice(object.elements(), start, stop, step);
    for (const Value& character : characters.list()) text += character.string();
    return text;
  }
  const List& items = object.list();
  const std::int64_t size = std::ssize(items);
  const std::int64_t stride = step.is_none() ? 1 : std::clamp(step.integer(), -size - 1, size + 1);
  if (stride == 0) throw InputError("a slice's step is zero");
  const std::int64_t lowest = stride > 0 ? 0 : -1;
  const auto bound = [&](const Value& index, bool low) {
    if (index.is_none()) return low ? lowest : lowest + size;
    return std::clamp(index.integer() + (index.integer() < 0 ? size : 0), lowest, lowest + size);
  };
  List picked;
  const std::int64_t end = bound(stop, stride < 0);
  for (std::int64_t i = bound(start, stride > 0); stride > 0 ? i < end : i > end; i += stride)
    picked.push_back(items[i]);
  return picked;
}

}  // namespace millrace::text::jinja
