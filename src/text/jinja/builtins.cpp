#include "text/jinja/builtins.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cmath>
#include <ctime>
#include <span>

#include "base/error.h"
#include "base/text.h"
#include "text/jinja/operators.h"
#include "text/utf8.h"

namespace millrace::text::jinja {
namespace {

using Self = const Value&;
using Args = const Arguments&;

struct Entry {
  std::string_view name;
  Builtin function;
};

Builtin find(std::span<const Entry> table, std::string_view name, std::string_view kind) {
  const auto entry = std::ranges::find(table, name, &Entry::name);
  if (entry == table.end()) throw InputError("the {} '{}' is not supported", kind, name);
  return entry->function;
}

// Strings.

bool is_space(std::string_view character) {
  utf8proc_int32_t code = 0;
  if (utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(character.data()), std::ssize(character),
                       &code) < 0)
    return false;
  const int direction = utf8proc_get_property(code)->bidi_class;  // Python's rule.
  return utf8proc_category(code) == UTF8PROC_CATEGORY_ZS || direction == UTF8PROC_BIDI_CLASS_WS ||
         direction == UTF8PROC_BIDI_CLASS_B || direction == UTF8PROC_BIDI_CLASS_S;
}

template <bool kLeft, bool kRight>
Value strip(Self self, Args args) {
  const std::string whole = to_text(self);
  const Value set = args.get(0, "chars");
  const auto unwanted = [&](std::string_view character) {
    return set.is_string() ? set.string().find(character) != std::string::npos : is_space(character);
  };
  std::string_view text = whole;
  while (kLeft && !text.empty()) {
    std::size_t end = 1;
    while (end < text.size() && (text[end] & 0xC0) == 0x80) ++end;
    if (!unwanted(text.substr(0, end))) break;
    text.remove_prefix(end);
  }
  while (kRight && !text.empty()) {
    std::size_t begin = text.size() - 1;
    while (begin > 0 && (text[begin] & 0xC0) == 0x80) --begin;
    if (!unwanted(text.substr(begin))) break;
    text = text.substr(0, begin);
  }
  return std::string(text);
}

Value split_string(Self self, Args args) {
  const Value separator = args.get(0, "sep", nullptr);
  const bool on_spaces = separator.is_none();
  if (!on_spaces && separator.string().empty()) throw InputError("split needs a separator");
  std::int64_t cuts = args.get(1, "maxsplit", std::int64_t{-1}).integer();
  std::string_view rest = self.string();
  List parts;
  while (parts.size() <= kMaxListItems) {
    if (on_spaces) rest.remove_prefix(std::min(rest.size(), rest.find_first_not_of(" \t\r\n")));
    if (on_spaces && rest.empty()) break;
    std::size_t end = on_spaces ? rest.find_first_of(" \t\r\n") : rest.find(separator.string());
    if (cuts == 0) end = std::string_view::npos;
    if (cuts > 0) --cuts;
    parts.emplace_back(std::string(rest.substr(0, end)));
    if (end == std::string_view::npos) break;
    rest.remove_prefix(end + (on_spaces ? 1 : separator.string().size()));
  }
  return parts;
}

Value join_with(const List& items, std::string_view separator) {
  std::string text;
  for (const Value& item : items) {
    if (&item != items.data()) append(text, separator);
    append(text, to_text(item));
  }
  return text;
}

Value replace(Self self, Args args) {
  const Value parts = split_string(to_text(self), {{args.get(0), args.get(2, "count", std::int64_t{-1})}});
  return join_with(parts.list(), to_text(args.get(1)));
}

template <bool kStart>
Value has_affix(Self self, Args args) {
  const Value affixes = args.get(0).is_list() ? args.get(0) : List{args.get(0)};
  return std::ranges::any_of(affixes.list(), [&](Self affix) {
    return kStart ? self.string().starts_with(affix.string()) : self.string().ends_with(affix.string());
  });
}

enum class Capitals { kNone, kAll, kFirst, kWords };

// ASCII letters only: templates change the case of roles and types.
template <Capitals kWhich>
Value recase(Self self, Args /*args*/) {
  std::string text = lower(to_text(self));
  for (std::size_t i = 0; i < text.size() && kWhich != Capitals::kNone; ++i) {
    const bool begins_word =
        i == 0 || (kWhich == Capitals::kWords && (text[i - 1] == ' ' || text[i - 1] == '-'));
    if (kWhich == Capitals::kAll || begins_word)
      text[i] = static_cast<char>(std::toupper(static_cast<unsigned char>(text[i])));
  }
  return text;
}

// Collections.

Value length(Self self, Args /*args*/) {
  if (self.is_string()) return static_cast<std::int64_t>(count_characters(self.string()));
  return static_cast<std::int64_t>(self.is_list() ? self.list().size() : self.elements().size());
}

Value items(Self self, Args /*args*/) {
  List pairs;
  if (self.is_undefined()) return pairs;
  for (const auto& [key, value] : self.dict().items) pairs.emplace_back(List{key, value});
  return pairs;
}

Value values(Self self, Args /*args*/) {
  List all;
  for (const auto& [key, value] : self.dict().items) all.push_back(value);
  return all;
}

Value dictsort(Self self, Args args) {
  List pairs = items(self, args).list();
  std::ranges::stable_sort(pairs, {}, [](Self pair) { return lower(pair.list()[0].string()); });
  return pairs;
}

Value attribute(Value item, const Value& path) {
  const std::string names = to_text(path);
  for (const std::string_view name : split(names, '.')) item = subscript(item, std::string(name));
  return item;
}

Arguments after(Args args, std::size_t count) {
  return {List(args.positional.begin() + std::min(count, args.positional.size()), args.positional.end())};
}

template <bool kKeep, bool kByAttribute>
Value select(Self self, Args args) {
  const Value test = args.get(kByAttribute ? 1 : 0);
  const Arguments rest = after(args, kByAttribute ? 2 : 1);
  List chosen;
  if (!self.truthy()) return chosen;
  for (const Value& item : self.elements()) {
    const Value subject = kByAttribute ? attribute(item, args.get(0)) : item;
    if ((test.is_undefined() ? subject : find_test(test.string())(subject, rest)).truthy() == kKeep)
      chosen.push_back(item);
  }
  return chosen;
}

Value map(Self self, Args args) {
  const Value* path = args.named.find("attribute");
  List mapped;
  for (const Value& item : self.elements()) {
    mapped.push_back(path != nullptr ? attribute(item, *path)
                                     : find_filter(args.get(0).string())(item, after(args, 1)));
    if (mapped.back().is_undefined()) mapped.back() = args.get(SIZE_MAX, "default");
  }
  return mapped;
}

// Conversions.

Value tojson(Self self, Args args) {
  if (args.get(0, "ensure_ascii").truthy()) throw InputError("tojson(ensure_ascii=true) is not supported");
  JsonStyle style{.sort_keys = args.get(3, "sort_keys").truthy()};
  if (const Value indent = args.get(1, "indent", nullptr); !indent.is_none()) {
    style.indent = static_cast<int>(std::clamp<std::int64_t>(indent.integer(), 0, 64));
    style.item_separator = ",";
  }
  if (const Value separators = args.get(2, "separators"); separators.truthy()) {
    style.item_separator = subscript(separators, std::int64_t{0}).string();
    style.key_separator = subscript(separators, std::int64_t{1}).string();
  }
  return to_json(self, style);
}

Value to_integer(Self self, Args /*args*/) {
  const double number = self.is_number() ? self.number() : parse_number(to_text(self)).value_or(0);
  return static_cast<std::int64_t>(std::abs(number) < 0x1p62 ? number : 0);
}

Value with_default(Self self, Args args) {
  const bool missing = self.is_undefined() || (args.get(1, "boolean").truthy() && !self.truthy());
  return missing ? args.get(0, "default_value", "") : self;
}

Value is_iterable(Self self, Args /*args*/) {
  return self.is_string() || self.is_list() || self.is_dict() || self.is_undefined();
}

// Global functions.

Value range(Args args) {
  const bool from_zero = args.positional.size() == 1;
  const auto stop = static_cast<double>(args.get(from_zero ? 0 : 1).integer());
  const auto step = static_cast<double>(args.get(2, {}, std::int64_t{1}).integer());
  const std::int64_t start = from_zero ? 0 : args.get(0).integer();
  List numbers;
  for (Value i = start; (stop - i.number()) * step > 0 && numbers.size() <= kMaxListItems;
       i = apply_operator("+", i, args.get(2, {}, std::int64_t{1})))
    numbers.push_back(i);
  return numbers;
}

Value strftime_now(Args args) {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  std::array<char, 256> text{};
  return std::string(text.data(),
                     std::strftime(text.data(), text.size(), args.get(0).string().c_str(), &local));
}

constexpr auto kFilters = std::to_array<Entry>({
    {"trim", strip<true, true>},
    {"lower", recase<Capitals::kNone>},
    {"upper", recase<Capitals::kAll>},
    {"capitalize", recase<Capitals::kFirst>},
    {"title", recase<Capitals::kWords>},
    {"replace", replace},
    {"length", length},
    {"count", length},
    {"items", items},
    {"dictsort", dictsort},
    {"select", select<true, false>},
    {"reject", select<false, false>},
    {"selectattr", select<true, true>},
    {"rejectattr", select<false, true>},
    {"map", map},
    {"tojson", tojson},
    {"int", to_integer},
    {"float", [](Self self, Args) -> Value { return parse_number(to_text(self)).value_or(0); }},
    {"default", with_default},
    {"d", with_default},
    {"string", [](Self self, Args) -> Value { return to_text(self); }},
    {"safe", [](Self self, Args) -> Value { return to_text(self); }},
    {"list", [](Self self, Args) -> Value { return self.elements(); }},
    {"first", [](Self self, Args) { return subscript(self.elements(), std::int64_t{0}); }},
    {"last", [](Self self, Args) { return subscript(self.elements(), std::int64_t{-1}); }},
    {"reverse", [](Self self, Args) { return slice(self, nullptr, nullptr, std::int64_t{-1}); }},
    {"join", [](Self self, Args args) { return join_with(self.elements(), to_text(args.get(0, "d"))); }},
});

constexpr Builtin kEqual = [](Self self, Args args) -> Value { return self == args.get(0); };

constexpr auto kTests = std::to_array<Entry>({
    {"defined", [](Self self, Args) -> Value { return !self.is_undefined(); }},
    {"undefined", [](Self self, Args) -> Value { return self.is_undefined(); }},
    {"none", [](Self self, Args) -> Value { return self.is_none(); }},
    {"boolean", [](Self self, Args) -> Value { return self.is_bool(); }},
    {"true", [](Self self, Args) -> Value { return self.is_bool() && self.truthy(); }},
    {"false", [](Self self, Args) -> Value { return self.is_bool() && !self.truthy(); }},
    {"integer", [](Self self, Args) -> Value { return self.is_integer(); }},
    {"float", [](Self self, Args) -> Value { return self.is_float(); }},
    {"number", [](Self self, Args) -> Value { return self.is_number(); }},
    {"string", [](Self self, Args) -> Value { return self.is_string(); }},
    {"mapping", [](Self self, Args) -> Value { return self.is_dict(); }},
    {"callable", [](Self self, Args) -> Value { return self.is_function(); }},
    {"odd", [](Self self, Args) -> Value { return self.integer() % 2 != 0; }},
    {"even", [](Self self, Args) -> Value { return self.integer() % 2 == 0; }},
    {"in", [](Self self, Args args) { return apply_operator("in", self, args.get(0)); }},
    {"ne", [](Self self, Args args) -> Value { return self != args.get(0); }},
    {"iterable", is_iterable},
    {"sequence", is_iterable},
    {"eq", kEqual},
    {"equalto", kEqual},
    {"==", kEqual},
});

constexpr auto kMethods = std::to_array<Entry>({
    {"strip", strip<true, true>},
    {"lstrip", strip<true, false>},
    {"rstrip", strip<false, true>},
    {"startswith", has_affix<true>},
    {"endswith", has_affix<false>},
    {"lower", recase<Capitals::kNone>},
    {"upper", recase<Capitals::kAll>},
    {"capitalize", recase<Capitals::kFirst>},
    {"title", recase<Capitals::kWords>},
    {"split", split_string},
    {"replace", replace},
    {"items", items},
    {"values", values},
    {"keys", [](Self self, Args) -> Value { return self.elements(); }},
    {"join", [](Self self, Args args) { return join_with(args.get(0).elements(), self.string()); }},
    {"get",
     [](Self self, Args args) {
       const Value* value = self.dict().find(to_text(args.get(0)));
       return value != nullptr ? *value : args.get(1, "default", nullptr);
     }},
});

}  // namespace

Builtin find_filter(std::string_view name) { return find(kFilters, name, "filter"); }
Builtin find_test(std::string_view name) { return find(kTests, name, "test"); }
Builtin find_method(std::string_view name) { return find(kMethods, name, "method"); }

const Dict& global_functions() {
  static const Dict functions{{
      {"range", Value::callable(range)},
      {"strftime_now", Value::callable(strftime_now)},
      {"dict", Value::callable([](Args args) -> Value { return args.named; })},
      {"namespace", Value::callable([](Args args) -> Value { return Dict{args.named.items, true}; })},
      {"raise_exception",
       Value::callable([](Args args) -> Value { throw InputError("{}", to_text(args.get(0))); })},
  }};
  return functions;
}

}  // namespace millrace::text::jinja
