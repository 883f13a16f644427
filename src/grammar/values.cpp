#include "grammar/values.h"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "base/error.h"
#include "grammar/pattern.h"

namespace millrace::grammar {
namespace {

constexpr int kMaxValueDepth = 200;

// A scalar as Python writes it.
std::string python_literal(const Json& value) {
  if (value.is_null()) return "None";
  if (value.is_boolean()) return value == true ? "True" : "False";
  std::string json = dump_json(value);
  if (!value.is_string()) return json;
  std::string quoted = "'";
  for (std::size_t at = 1; at + 1 < json.size(); ++at) {
    if (json[at] == '\'' || (json[at] == '\\' && json[at + 1] != '"')) quoted += '\\';
    quoted += json[at] == '\\' ? json[++at] : json[at];
  }
  return quoted + '\'';
}

}  // namespace

Values::Values(Rules& rules, const Json& schema, Dialect dialect)
    : rules_(rules), schema_(schema), dialect_(std::move(dialect)) {
  if (!schema.is_object() && !schema.is_boolean()) throw InputError("a JSON schema must be an object");
  quotings_.push_back(dialect_.quote.empty() ? Quoting{U"\"", Spelling::kJson}
                                             : Quoting{dialect_.quote, Spelling::kAsTheyAre});
  if (dialect_.python.of_structures) quotings_.push_back({U"'", Spelling::kSingleQuoted});
}

std::vector<Parts> Values::cases(const Parts& parts) {
  return schema_.cases(parts, [&](const Parts& one) { return rules_.is_dead(rules_.add(ways(one, true))); });
}

Item Values::value(const Parts& parts, bool strings_too) {
  if (const auto known = known_.find({parts, strings_too}); known != known_.end()) return known->second;
  if (++depth_ > kMaxValueDepth) throw InputError("its values nest deeper than {} levels", kMaxValueDepth);
  const Item rule = known_[{parts, strings_too}] = rules_.reserve();
  Alternatives alternatives;
  for (const Parts& one : cases(parts))
    std::ranges::move(ways(one, strings_too), std::back_inserter(alternatives));
  --depth_;
  return rules_.define(rule, std::move(alternatives));
}

std::optional<Automaton> Values::strings(const Parts& parts) {
  Automaton all;
  for (const Parts& one : cases(parts)) {
    if (const auto values = schema_.listed_values(one)) {
      std::vector<std::u32string> words;
      for (const Json* value : *values) {
        if (value->is_string()) words.push_back(decoded(value->get_ref<const std::string&>()));
      }
      all = all | Automaton::of_words(words);
    } else if (schema_.types(one).contains("string")) {
      const Schema::Strings allowed = schema_.strings(one);
      if (!allowed.texts && allowed.length.least == 0 && allowed.length.most == kUnbounded)
        return std::nullopt;
      all = all | allowed.automaton();
    }
  }
  return all;
}

Alternatives Values::ways(const Parts& parts, bool strings_too) {
  Alternatives alternatives;
  if (const auto values = schema_.listed_values(parts)) {
    for (const Json* value : *values) {
      if (strings_too || !value->is_string()) alternatives.push_back({listed(*value)});
    }
    return alternatives;
  }
  const std::set<std::string> types = schema_.types(parts);
  if (types.contains("null")) alternatives.push_back({listed(nullptr)});
  if (types.contains("boolean")) alternatives.insert(alternatives.end(), {{listed(true)}, {listed(false)}});
  if (types.contains("integer"))
    alternatives.push_back(
        {rules_.texts(schema_.numbers(parts, !types.contains("number")), Spelling::kAsTheyAre)});
  if (types.contains("string") && strings_too) {
    for (const Quoting& quoting : quotings_) alternatives.push_back(string(parts, quoting));
  }
  if (types.contains("array")) alternatives.push_back(array(parts));
  if (types.contains("object")) alternatives.push_back(object(parts));
  return alternatives;
}

Item Values::listed(const Json& value) {
  if (value.is_string() && !dialect_.quote.empty())
    return literal(dialect_.quote + decoded(value.get_ref<const std::string&>()) + dialect_.quote);
  if (!value.is_structured()) {
    const auto [of_null, of_booleans, of_structures] = dialect_.python;
    std::set<std::string> spellings = {dump_json(value), value.dump(-1, ' ', /*ensure_ascii=*/true)};
    if (of_structures || (value.is_null() && of_null) || (value.is_boolean() && of_booleans))
      spellings.insert(python_literal(value));
    Alternatives alternatives;
    for (const std::string& spelling : spellings) alternatives.push_back({literal(decoded(spelling))});
    return alternatives.size() == 1 ? alternatives[0][0] : rules_.add(std::move(alternatives));
  }
  Sequence sequence{literal(value.is_array() ? U"[" : U"{")};
  for (const auto& [name, inner] : value.items()) {
    if (sequence.size() > 1) sequence.push_back(literal(U","));
    sequence.push_back(rules_.space());
    if (value.is_object()) sequence.insert(sequence.end(), {key(name), rules_.space()});
    sequence.push_back(listed(inner));
  }
  sequence.insert(sequence.end(), {rules_.space(), literal(value.is_array() ? U"]" : U"}")});
  return rules_.add({sequence});
}

// Returns a rule for a member's key together with its colon.
Item Values::key(const Names& names) {
  static const Automaton kBareNames = matching(R"(^[^\x00-\x20"':{}][^:}]*$)");
  const bool is_bare = !dialect_.quote.empty();
  const Item colon = literal(U":");
  if (const auto* name = std::get_if<std::string>(&names)) {
    Alternatives spellings{{listed(*name), colon}};
    if (is_bare && kBareNames.holds(decoded(*name))) spellings.push_back({literal(decoded(*name)), colon});
    return rules_.add(std::move(spellings));
  }
  const auto& others = std::get<Automaton>(names);
  if (is_bare) return rules_.texts(others & kBareNames, Spelling::kAsTheyAre, {colon});
  Alternatives spellings;
  for (const auto& [mark, spelling] : quotings_)
    spellings.push_back({literal(mark), rules_.texts(others, spelling, {literal(mark + U":")})});
  return rules_.add(std::move(spellings));
}

Sequence Values::string(const Parts& parts, const Quoting& quoting) {
  const Schema::Strings allowed = schema_.strings(parts);
  const Item mark = literal(quoting.mark);
  const auto [least, most] = allowed.length;
  if (!allowed.texts && least == 0 && most == kUnbounded && !dialect_.markers.empty()) {
    const auto [text, is_new] = texts_with_markers_.try_emplace(quoting.spelling);
    if (is_new)
      text->second = rules_.texts(Automaton::without({}), quoting.spelling, {}, text_and(dialect_.markers));
    return {mark, text->second, mark};
  }
  if (!allowed.texts) return {mark, rules_.any_text(least, most, quoting.spelling), mark};
  try {
    return {mark, rules_.texts(allowed.automaton(), quoting.spelling, {mark})};
  } catch (const InputError& error) {
    const Json& part = **std::ranges::find_if(
        parts, [](const Json* one) { return one->contains("pattern") || one->contains("format"); });
    schema_.refuse(part, part.contains("pattern") ? "pattern" : "format",
                   std::format("cannot be enforced at these lengths: {}", error.what()));
  }
}

Sequence Values::array(const Parts& parts) {
  const auto [least, most] = schema_.bounds(parts, "minItems", "maxItems");
  const int apart = std::max(1, schema_.tuple_length(parts));
  const Item later = rules_.add({{literal(U","), rules_.space(), value(schema_.item(parts, apart))}});
  Item rest =
      rules_.repeat(later, std::max(0, least - apart), most == kUnbounded ? most : std::max(0, most - apart));
  for (int index = apart - 1; index >= 0; --index) {
    Alternatives alternatives;
    if (index >= least) alternatives.emplace_back();
    if (most == kUnbounded || (index < most && least <= most))
      alternatives.push_back(
          {literal(index > 0 ? U"," : U""), rules_.space(), value(schema_.item(parts, index)), rest});
    rest = rules_.add(std::move(alternatives));
  }
  return {literal(U"["), rest, rules_.space(), literal(U"]")};
}

Sequence Values::object(const Parts& parts) {
  const auto write = [&](const Names& names, const Parts& own) -> Member {
    const Item member = rules_.add({{rules_.space(), key(names), rules_.space(), value(own)}});
    return {member, rules_.add({{literal(U","), member}})};
  };
  return {literal(U"{"), members(parts, write), rules_.space(), literal(U"}")};
}

Item Values::members(const Parts& parts, const WriteMember& write) {
  const std::set<std::string> required = schema_.required_names(parts);
  // Branches of a union mostly differ in a tag, and comparing them need then go no further.
  for (const std::string& name : required) {
    const Parts own = schema_.property(parts, name);
    const bool is_tag = std::ranges::any_of(
        own, [](const Json* part) { return part->contains("const") || part->contains("enum"); });
    if (is_tag && rules_.is_dead(value(own))) return value(own);
  }
  const std::optional<Automaton> allowed_names = strings(schema_.name_rules(parts));
  const std::vector<std::string> names = schema_.declared_names(parts);
  std::vector<Member> declared;
  for (const std::string& name : names) {
    const bool is_allowed = !allowed_names || allowed_names->holds(decoded(name));
    declared.push_back(is_allowed ? write(name, schema_.property(parts, name))
                                  : Member{rules_.add({}), rules_.add({})});
    declared.back().is_required = required.contains(name);
  }
  const Member other = other_members(parts, names, allowed_names, write);
  const bool is_closed = rules_.is_dead(other.as_first);
  Schema::Bounds count = schema_.bounds(parts, "minProperties", "maxProperties");
  if (is_closed && count.most >= std::ssize(names)) count.most = kUnbounded;
  if (!is_closed && count.least > std::ssize(required) + 1) {
    schema_.refuse(**std::ranges::max_element(
                       parts, {}, [](const Json* part) { return part->value("minProperties", 0); }),
                   "minProperties",
                   "cannot be enforced where a name that is not declared could be written twice");
  }
  if (dialect_.any_order && count.least <= std::ssize(required) && count.most == kUnbounded) {
    if (const std::optional<Item> unordered = members_in_any_order(rules_, declared, other))
      return *unordered;
  }
  return members_in_order(rules_, declared, other, count);
}

Member Values::other_members(const Parts& parts, const std::vector<std::string>& declared,
                             const std::optional<Automaton>& names, const WriteMember& write) {
  const auto is_closed = [](const Json* part) {
    return part->contains("additionalProperties") && (*part)["additionalProperties"] == false &&
           !part->contains("patternProperties");
  };
  Alternatives as_first;
  Alternatives as_later;
  if (std::ranges::none_of(parts, is_closed)) {
    std::vector<std::u32string> taken(declared.size());
    std::ranges::transform(declared, taken.begin(), decoded);
    const Automaton free = names.value_or(Automaton::of_length(0, kUnbounded)) - Automaton::of_words(taken);
    for (const auto& [keys, own] : schema_.other_properties(parts, free)) {
      const Member member = write(keys, own);
      as_first.push_back({member.as_first});
      as_later.push_back({member.as_later});
    }
  }
  return {rules_.add(std::move(as_first)), rules_.add(std::move(as_later))};
}

}  // namespace millrace::grammar
