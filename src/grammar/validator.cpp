#include "grammar/validator.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>

#include "base/budget.h"
#include "grammar/keywords.h"
#include "grammar/pattern.h"
#include "grammar/scalars.h"

namespace millrace::grammar {
namespace {

// Replies are read on the thread that schedules the cluster, so the work is bounded.
constexpr int kMostValidationSteps = 20'000;
constexpr int kMostValidationDepth = 200;
constexpr double kPatternSeconds = 0.02;
constexpr std::size_t kMostPatterns = 16;

bool has_type(const Json& value, const Json& type) {
  if (std::ranges::count(kTypes, type) == 0) return true;
  return type == "integer" ? is_whole(value) : type == value.type_name();
}

bool is_within(const Json& schema, const char* least_keyword, const char* most_keyword, double amount) {
  const Json& least = member(schema, least_keyword);
  const Json& most = member(schema, most_keyword);
  return !(least.is_number() && amount < least) && !(most.is_number() && amount > most);
}

bool fits_number_keywords(const Json& schema, double number) {
  const Json& factor = member(schema, "multipleOf");
  return is_within(schema, "minimum", "maximum", number) &&
         is_within(schema, "exclusiveMinimum", "exclusiveMaximum", number) &&
         member(schema, "exclusiveMinimum") != number && member(schema, "exclusiveMaximum") != number &&
         (!is_whole(factor) || factor < 1 || std::fmod(number, factor.get<double>()) == 0);
}

}  // namespace

bool Validator::admits(Path path, const Json& value) { return start(path, value, false); }
bool Validator::admits_type_of(Path path, const Json& example) { return start(path, example, true); }

bool Validator::start(Path path, const Json& value, bool only_type) {
  only_type_ = only_type;
  steps_left_ = kMostValidationSteps;
  return fits(root_, path, value, 0);
}

bool Validator::fits(const Json& schema, Path path, const Json& value, int depth) {
  if (!schema.is_object()) return schema != false;
  if (--steps_left_ < 0 || depth > kMostValidationDepth) return true;
  const auto fits_part = [&](const Json& part) { return fits(part, path, value, depth + 1); };
  if (const Json* target = find_reference(root_, member(schema, "$ref"));
      target != nullptr && !fits_part(*target))
    return false;
  if (const Json& all = member(schema, "allOf"); all.is_array() && !std::ranges::all_of(all, fits_part))
    return false;
  for (const char* keyword : {"anyOf", "oneOf"}) {
    if (const Json& some = member(schema, keyword); some.is_array() && std::ranges::none_of(some, fits_part))
      return false;
  }
  const auto allows_type_of = [&](const Json& example) {
    const Json& types = member(schema, "type");
    return types.empty() ||
           std::ranges::any_of(types, [&](const Json& type) { return has_type(example, type); });
  };
  if (!path.empty()) {
    const bool is_member = std::holds_alternative<std::string>(path.front());
    return allows_type_of(is_member ? Json::object() : Json::array()) &&
           fits_below(schema, path, value, depth);
  }
  const auto is_it = [&](const Json& listed) {
    return only_type_ ? std::string_view(listed.type_name()) == value.type_name() : listed == value;
  };
  if (schema.contains("const") && !is_it(schema["const"])) return false;
  if (const Json& listed = member(schema, "enum"); listed.is_array() && std::ranges::none_of(listed, is_it))
    return false;
  if (value.is_null() && member(schema, "nullable") == true) return true;  // "nullable" is OpenAPI's keyword.
  return allows_type_of(value) && (only_type_ || fits_keywords(schema, value, depth));
}

bool Validator::fits_below(const Json& schema, Path path, const Json& value, int depth) {
  const auto fits_part = [&](const Json& part) { return fits(part, path.subspan(1), value, depth + 1); };
  if (const auto* index = std::get_if<std::size_t>(&path.front())) {
    const Json& tuple = member(schema, tuple_keyword(schema));
    if (tuple.is_array() && *index < tuple.size()) return fits_part(tuple[*index]);
    return fits_part(member(schema, member(schema, "items").is_array() ? "additionalItems" : "items"));
  }
  const auto& name = std::get<std::string>(path.front());
  const Json& declared = member(member(schema, "properties"), name);
  bool is_described = !declared.is_null();
  for (const auto& rule : member(schema, "patternProperties").items()) {
    if (!matches(rule.key(), name)) continue;
    if (!fits_part(rule.value())) return false;
    is_described = true;
  }
  return fits_part(is_described ? declared : member(schema, "additionalProperties"));
}

bool Validator::fits_keywords(const Json& schema, const Json& value, int depth) {
  if (value.is_number()) return fits_number_keywords(schema, value.get<double>());
  if (value.is_string()) return fits_string_keywords(schema, value.get_ref<const std::string&>());
  if (!value.is_structured()) return true;
  std::size_t index = 0;
  for (const auto& [name, inner] : value.items()) {
    const Step step = value.is_array() ? Step(index++) : Step(name);
    if (!fits_below(schema, {&step, 1}, inner, depth)) return false;
  }
  const auto size = static_cast<double>(value.size());
  if (value.is_array()) return is_within(schema, "minItems", "maxItems", size);
  const auto is_there = [&](const Json& name) { return !name.is_string() || value.contains(name); };
  return is_within(schema, "minProperties", "maxProperties", size) &&
         std::ranges::all_of(member(schema, "required"), is_there);
}

bool Validator::fits_string_keywords(const Json& schema, const std::string& text) {
  const std::u32string characters = decoded(text);
  const Json& pattern = member(schema, "pattern");
  const Json& format = member(schema, "format");
  const std::optional<Automaton> formatted = format.is_string() ? strings_in_format(format) : std::nullopt;
  return is_within(schema, "minLength", "maxLength", static_cast<double>(characters.size())) &&
         (!pattern.is_string() || matches(pattern, text)) && (!formatted || formatted->holds(characters));
}

bool Validator::matches(const std::string& pattern, const std::string& text) {
  if (patterns_.size() == kMostPatterns && !patterns_.contains(pattern)) return true;
  const auto [known, is_new] = patterns_.try_emplace(pattern);
  try {
    const Budget budget({kPatternSeconds});
    if (is_new) known->second = matching(pattern);
  } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): such a pattern rules nothing out.
  }
  return !known->second || known->second->holds(decoded(text));
}

}  // namespace millrace::grammar
