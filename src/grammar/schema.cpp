#include "grammar/schema.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <cmath>

#include "base/budget.h"
#include "base/text.h"
#include "grammar/keywords.h"
#include "grammar/pattern.h"
#include "grammar/scalars.h"

namespace millrace::grammar {
namespace {

constexpr int kMaxReferenceDepth = 64;
constexpr std::size_t kMaxCases = 4096;
constexpr double kMaxCount = 1e6;
constexpr double kMaxFactor = 10'000;
constexpr std::size_t kMaxNamePatterns = 6;

bool allows_anything(const Json& part) { return part == true || part == Json::object(); }

// Whether `value` holds an integer so large that reading it as a double may have changed its digits.
bool holds_rounded_integer(const Json& value) {
  return value.is_structured() ? std::ranges::any_of(value, holds_rounded_integer)
                               : value.is_number_float() && std::abs(value.get<double>()) >= 0x1p63;
}

}  // namespace

Automaton Schema::Strings::automaton() const {
  const Automaton sized = Automaton::of_length(length.least, length.most);
  return texts ? *texts & sized : sized;
}

Schema::Schema(const Json& root) : root_(root), places_{{&root, "#"}} {}

void Schema::refuse(const Json& part, std::string_view keyword, std::string_view why) const {
  throw InputError("{}: the keyword '{}' {}", places_.at(&part).substr(0, 300), keyword, why);
}

const Json* Schema::under(const Json& part, const char* keyword) {
  const Json* inner = &part[keyword];
  if (!inner->is_object() && !inner->is_boolean()) refuse(part, keyword, "must be a schema");
  places_.try_emplace(inner, std::format("{}/{}", places_.at(&part), keyword));
  return inner;
}

const Json* Schema::under(const Json& part, const char* keyword, const std::string& key) {
  const Json& all = part[keyword];
  const Json* inner = all.is_array() ? &all[std::stoul(key)] : &all[key];
  if (!inner->is_object() && !inner->is_boolean()) refuse(part, keyword, "must hold schemas");
  places_.try_emplace(inner, std::format("{}/{}/{}", places_.at(&part), keyword, key));
  return inner;
}

const Json* Schema::referred_to(const Json& part) {
  const std::string reference = percent_decoded(part["$ref"].get<std::string>());
  if (reference != "#" && !reference.starts_with("#/"))
    refuse(part, "$ref", "must point into this schema, with '#/'");
  const Json* target = find_reference(root_, part["$ref"]);
  if (target != nullptr && (target->is_object() || target->is_boolean())) {
    places_.try_emplace(target, reference);
    return target;
  }
  refuse(part, "$ref", std::format("finds no schema at {}", reference.substr(0, 200)));
}

void Schema::check(const Json& part) const {
  const auto require = [&](std::initializer_list<const char*> keywords, auto test, std::string_view why) {
    for (const char* keyword : keywords) {
      if (part.contains(keyword) && !test(part[keyword])) refuse(part, keyword, why);
    }
  };
  constexpr std::string_view kCannot = "cannot be enforced";
  require(
      {"if", "dependentRequired", "dependentSchemas", "dependencies", "contains", "$dynamicRef",
       "$recursiveRef"},
      [](const Json&) { return false; }, kCannot);
  require({"unevaluatedProperties", "unevaluatedItems"}, allows_anything, kCannot);
  require({"uniqueItems"}, [](const Json& value) { return value == false; }, kCannot);
  require({"not"}, [](const Json& value) { return value == false || allows_anything(value); }, kCannot);
  require({"const", "enum"}, std::not_fn(holds_rounded_integer), "may hold no number beyond 64 bits");
  require(
      {"multipleOf"}, [](const Json& value) { return is_whole(value) && value >= 1 && value <= kMaxFactor; },
      std::format("can be enforced only for a whole number up to {}", kMaxFactor));
  require(
      {"minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"},
      [](const Json& value) { return is_whole(value) && value >= 0; }, "must be a whole number");
  require(
      {"minLength", "minItems", "minProperties"}, [](const Json& value) { return value <= kMaxCount; },
      std::format("may be at most {:.0f}", kMaxCount));
  require({"minimum", "maximum"}, std::mem_fn(&Json::is_number), "must be a number");
  require(
      {"exclusiveMinimum", "exclusiveMaximum"},
      [](const Json& value) { return value.is_number() || value.is_boolean(); }, "must be a number");
  require({"$ref", "pattern", "format"}, std::mem_fn(&Json::is_string), "must be a string");
  require({"properties", "patternProperties"}, std::mem_fn(&Json::is_object), "must be an object");
  require({"enum", "allOf", "anyOf", "oneOf", "prefixItems"}, std::mem_fn(&Json::is_array),
          "must be an array");
  require(
      {"required"},
      [](const Json& value) { return value.is_array() && std::ranges::all_of(value, &Json::is_string); },
      "must list names");
}

std::vector<Parts> Schema::cases(const Parts& parts, const IsEmpty& is_empty) {
  std::vector<Pending> pending;
  for (auto part = parts.rbegin(); part != parts.rend(); ++part) pending.push_back({*part, 0});
  std::vector<Parts> found;
  expand(std::move(pending), {}, is_empty, found);
  return found;
}

void Schema::expand(std::vector<Pending> pending, Parts done, const IsEmpty& is_empty,
                    std::vector<Parts>& found) {
  while (!pending.empty()) {
    Budget::check();
    const Pending next = pending.back();
    pending.pop_back();
    const Json& part = *next.part;
    if (next.choice != nullptr) return choose(next, pending, done, is_empty, found);
    if (part == false || (part.contains("not") && allows_anything(part["not"]))) return;
    if (part == true) continue;
    if (next.depth > kMaxReferenceDepth) refuse(part, "$ref", "leads round in a circle, or too deep");
    check(part);
    if (std::ranges::count(done, &part) == 0) done.push_back(&part);
    for (const char* keyword : {"anyOf", "oneOf"}) {
      if (part.contains(keyword)) pending.insert(pending.begin(), {&part, next.depth, keyword});
    }
    for (std::size_t i = member(part, "allOf").size(); i-- > 0;)
      pending.push_back({under(part, "allOf", std::to_string(i)), next.depth + 1});
    if (part.contains("$ref")) pending.push_back({referred_to(part), next.depth + 1});
  }
  found.push_back(std::move(done));
}

void Schema::choose(const Pending& choice, const std::vector<Pending>& pending, const Parts& done,
                    const IsEmpty& is_empty, std::vector<Parts>& found) {
  const Json& part = *choice.part;
  if (done.size() > kMaxCases / 8) refuse(part, choice.choice, "combines too many schemas");
  const auto with = [&](std::initializer_list<std::size_t> branches) {
    std::vector<Pending> more = pending;
    for (const std::size_t branch : branches)
      more.push_back({under(part, choice.choice, std::to_string(branch)), choice.depth + 1});
    return more;
  };
  for (std::size_t branch = 0; branch < part[choice.choice].size(); ++branch) {
    expand(with({branch}), done, is_empty, found);
    if (found.size() > kMaxCases)
      refuse(part, choice.choice, std::format("makes more than {} cases", kMaxCases));
    for (std::size_t other = 0; other < branch && choice.choice == std::string_view("oneOf"); ++other) {
      std::vector<Parts> both;
      expand(with({branch, other}), done, is_empty, both);
      if (!std::ranges::all_of(both, is_empty))
        refuse(
            part, "oneOf",
            std::format("cannot be enforced, since a value may fit both branch {} and branch {}; use anyOf",
                        other, branch));
    }
  }
}

std::set<std::string> Schema::types(const Parts& parts) const {
  std::set<std::string> allowed(kTypes.begin(), kTypes.end());
  for (const Json* part : parts) {
    if (!part->contains("type")) continue;
    std::set<std::string> own;
    for (const Json& type : (*part)["type"]) {
      if (std::ranges::count(kTypes, type) == 0)
        refuse(*part, "type", "does not know " + dump_json(type).substr(0, 100));
      own.insert(type.get<std::string>());
    }
    if (own.contains("number")) own.insert("integer");
    std::erase_if(allowed, [&](const std::string& type) { return !own.contains(type); });
  }
  return allowed;
}

std::optional<std::vector<const Json*>> Schema::listed_values(const Parts& parts) {
  std::optional<std::vector<const Json*>> values;
  for (const Json* part : parts) {
    for (const char* keyword : {"const", "enum"}) {
      if (!part->contains(keyword)) continue;
      std::vector<const Json*> own{&(*part)[keyword]};
      if (keyword == std::string_view("enum")) {
        own.clear();
        for (const Json& value : (*part)[keyword]) own.push_back(&value);
      }
      std::erase_if(own, [&](const Json* value) {
        Budget::check();
        return values && std::ranges::none_of(*values, [&](const Json* known) { return *known == *value; });
      });
      values = std::move(own);
    }
  }
  if (!values || values->empty()) return values;
  const std::set<std::string> allowed = types(parts);
  const Strings texts = strings(parts);
  const Automaton amounts = numbers(parts, false);
  std::erase_if(*values, [&](const Json* value) {
    if (!allowed.contains(is_whole(*value) ? "integer" : value->type_name())) return true;
    if (value->is_number()) return !amounts.holds(decoded(plain_decimal(*value)));
    if (value->is_string()) {
      const std::u32string text = decoded(value->get_ref<const std::string&>());
      return std::ssize(text) < texts.length.least ||
             (texts.length.most != kUnbounded && std::ssize(text) > texts.length.most) ||
             (texts.texts && !texts.texts->holds(text));
    }
    for (const Json* part : value->is_structured() ? parts : Parts()) {
      for (const char* keyword :
           {"items", "prefixItems", "minItems", "maxItems", "properties", "patternProperties",
            "additionalProperties", "propertyNames", "required", "minProperties", "maxProperties"}) {
        if (part->contains(keyword)) refuse(*part, keyword, "cannot be enforced on a listed array or object");
      }
    }
    return false;
  });
  return values;
}

Schema::Bounds Schema::bounds(const Parts& parts, const char* least_keyword, const char* most_keyword) const {
  // No reply that fits a context comes near the largest int.
  constexpr double kNoLimit = 1e9;
  double least = 0;
  double most = kNoLimit;
  for (const Json* part : parts) {
    least = std::max(least, part->value(least_keyword, 0.0));
    most = std::min(most, part->value(most_keyword, kNoLimit));
  }
  return {static_cast<int>(least), most == kNoLimit ? kUnbounded : static_cast<int>(most)};
}

Automaton Schema::numbers(const Parts& parts, bool integers) const {
  std::optional<Automaton> allowed;
  const auto narrow = [&](const Automaton& more) {
    allowed = allowed.value_or(plain_numbers(integers)) & more;
  };
  for (const Json* part : parts) {
    for (const bool above : {true, false}) {
      const Json& bound = member(*part, above ? "minimum" : "maximum");
      const Json& exclusive = member(*part, above ? "exclusiveMinimum" : "exclusiveMaximum");
      if (bound.is_number()) narrow(numbers_beyond(bound, above, exclusive == true));
      if (exclusive.is_number()) narrow(numbers_beyond(exclusive, above, true));
    }
    if (part->contains("multipleOf")) narrow(multiples_of((*part)["multipleOf"].get<int>()));
  }
  return allowed.value_or(integers ? plain_numbers(true) : all_numbers());
}

const Automaton& Schema::pattern(const Json& part, const char* keyword, const std::string& text) {
  if (const auto known = patterns_.find(text); known != patterns_.end()) return known->second;
  try {
    return patterns_[text] = matching(text);
  } catch (const InputError& error) {
    refuse(part, keyword, std::format("cannot be enforced: {}", error.what()));
  }
}

Schema::Strings Schema::strings(const Parts& parts) {
  Strings allowed{bounds(parts, "minLength", "maxLength")};
  const auto narrow = [&](const Automaton& more) {
    allowed.texts = allowed.texts ? *allowed.texts & more : more;
  };
  for (const Json* part : parts) {
    if (part->contains("pattern")) narrow(pattern(*part, "pattern", (*part)["pattern"]));
    if (!part->contains("format")) continue;
    if (const auto formatted = strings_in_format((*part)["format"])) narrow(*formatted);
  }
  return allowed;
}

int Schema::tuple_length(const Parts& parts) const {
  std::size_t length = 0;
  for (const Json* part : parts) length = std::max(length, member(*part, tuple_keyword(*part)).size());
  return static_cast<int>(length);
}

Parts Schema::item(const Parts& parts, int index) {
  Parts found;
  for (const Json* part : parts) {
    const char* tuple = tuple_keyword(*part);
    const char* rest = tuple == std::string_view("items") ? "additionalItems" : "items";
    if (std::cmp_less(index, member(*part, tuple).size())) {
      found.push_back(under(*part, tuple, std::to_string(index)));
    } else if (part->contains(rest)) {
      found.push_back(under(*part, rest));
    }
  }
  return found;
}

std::vector<std::string> Schema::declared_names(const Parts& parts) const {
  std::vector<std::string> names;
  std::set<std::string> seen;
  const auto add = [&](const std::string& name) {
    if (seen.insert(name).second) names.push_back(name);
  };
  for (const Json* part : parts) {
    for (const auto& property : member(*part, "properties").items()) add(property.key());
  }
  std::ranges::for_each(required_names(parts), add);
  return names;
}

std::set<std::string> Schema::required_names(const Parts& parts) const {
  std::set<std::string> names;
  for (const Json* part : parts) {
    for (const Json& name : member(*part, "required")) names.insert(name.get<std::string>());
    // "discriminator" is OpenAPI's keyword, which pydantic writes. Its property is required, since without it
    // a value could fit several branches.
    if (const Json& tag = member(member(*part, "discriminator"), "propertyName"); tag.is_string())
      names.insert(tag.get<std::string>());
  }
  return names;
}

Parts Schema::name_rules(const Parts& parts) {
  Parts found;
  for (const Json* part : parts) {
    if (part->contains("propertyNames")) found.push_back(under(*part, "propertyNames"));
  }
  return found;
}

Parts Schema::applying_to(const Parts& parts, const std::function<bool(const Automaton&)>& matches,
                          const std::string* name) {
  Parts found;
  for (const Json* part : parts) {
    const std::size_t before = found.size();
    if (name != nullptr && member(*part, "properties").contains(*name))
      found.push_back(under(*part, "properties", *name));
    for (const auto& rule : member(*part, "patternProperties").items()) {
      if (matches(pattern(*part, "patternProperties", rule.key())))
        found.push_back(under(*part, "patternProperties", rule.key()));
    }
    if (found.size() == before && part->contains("additionalProperties"))
      found.push_back(under(*part, "additionalProperties"));
  }
  return found;
}

Parts Schema::property(const Parts& parts, const std::string& name) {
  return applying_to(parts, [&](const Automaton& names) { return names.holds(decoded(name)); }, &name);
}

std::vector<std::pair<Automaton, Parts>> Schema::other_properties(const Parts& parts,
                                                                  const Automaton& names) {
  std::vector<const Automaton*> patterns;
  for (const Json* part : parts) {
    for (const auto& rule : member(*part, "patternProperties").items()) {
      patterns.push_back(&pattern(*part, "patternProperties", rule.key()));
      if (patterns.size() > kMaxNamePatterns)
        refuse(*part, "patternProperties", std::format("may have at most {} patterns", kMaxNamePatterns));
    }
  }
  std::vector<std::pair<Automaton, Parts>> kinds;
  for (unsigned matched = 0; matched < 1U << patterns.size(); ++matched) {
    const auto matches = [&](const Automaton& one) {
      return (matched >> (std::ranges::find(patterns, &one) - patterns.begin()) & 1) != 0;
    };
    Automaton own = names;
    for (const Automaton* one : patterns) own = matches(*one) ? own & *one : own - *one;
    if (!own.states.empty()) kinds.emplace_back(std::move(own), applying_to(parts, matches, nullptr));
  }
  return kinds;
}

}  // namespace millrace::grammar
