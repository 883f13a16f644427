#include "grammar/values.h"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "base/error.h"
#include "grammar/pattern.h"

namespace millrace::grammar {
namespace {

constexpr int kMaxValueDepth = 200;

void append(Sequence& sequence, const Sequence& more) {
  sequence.insert(sequence.end(), more.begin(), more.end());
}

}  // namespace

Values::Values(Rules& rules, const Json& schema, std::u32string quote)
    : rules_(rules), schema_(schema), quote_(std::move(quote)) {
  if (!schema.is_object() && !schema.is_boolean()) throw InputError("a JSON schema must be an object");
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
      if (strings_too || !value->is_string()) alternatives.push_back(listed(*value));
    }
    return alternatives;
  }
  const std::set<std::string> types = schema_.types(parts);
  if (types.contains("null")) alternatives.push_back({literal(U"null")});
  if (types.contains("boolean"))
    alternatives.insert(alternatives.end(), {{literal(U"true")}, {literal(U"false")}});
  if (types.contains("integer"))
    alternatives.push_back(
        {rules_.texts(schema_.numbers(parts, !types.contains("number")), Spelling::kAsTheyAre)});
  if (types.contains("string") && strings_too) alternatives.push_back(string(parts));
  if (types.contains("array")) alternatives.push_back(array(parts));
  if (types.contains("object")) alternatives.push_back(object(parts));
  return alternatives;
}

Sequence Values::listed(const Json& value) {
  if (value.is_string() && !quote_.empty())
    return {literal(quote_ + decoded(value.get_ref<const std::string&>()) + quote_)};
  if (!value.is_structured()) return {literal(decoded(dump_json(value)))};
  Sequence sequence{literal(value.is_array() ? U"[" : U"{")};
  for (const auto& [name, inner] : value.items()) {
    if (sequence.size() > 1) sequence.push_back(literal(U","));
    sequence.push_back(rules_.space());
    if (value.is_object()) append(sequence, key(name));
    append(sequence, listed(inner));
  }
  append(sequence, {rules_.space(), literal(value.is_array() ? U"]" : U"}")});
  return sequence;
}

Sequence Values::key(const std::string& name) {
  return {literal(decoded(quote_.empty() ? dump_json(name) : name) + U":"), rules_.space()};
}

Sequence Values::string(const Parts& parts) {
  const Schema::Strings allowed = schema_.strings(parts);
  if (!allowed.texts)
    return {quote(), rules_.any_text(allowed.length.least, allowed.length.most, spelling()), quote()};
  try {
    return {quote(), rules_.texts(allowed.automaton(), spelling(), {quote()})};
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
  const std::set<std::string> required = schema_.required_names(parts);
  // Branches of a union mostly differ in a tag, and comparing them need then go no further.
  for (const std::string& name : required) {
    const Parts own = schema_.property(parts, name);
    const bool is_tag = std::ranges::any_of(
        own, [](const Json* part) { return part->contains("const") || part->contains("enum"); });
    if (is_tag && rules_.is_dead(value(own))) return {value(own)};
  }
  const std::optional<Automaton> allowed_names = strings(schema_.name_rules(parts));
  const std::vector<std::string> names = schema_.declared_names(parts);
  std::vector<Member> declared;
  for (const std::string& name : names) {
    Sequence written = key(name);
    written.push_back(!allowed_names || allowed_names->holds(decoded(name))
                          ? value(schema_.property(parts, name))
                          : rules_.add({}));
    declared.push_back({rules_.add({written}), required.contains(name)});
  }
  const Item other = other_members(parts, names, allowed_names);
  Schema::Bounds count = schema_.bounds(parts, "minProperties", "maxProperties");
  if (rules_.is_dead(other) && count.most >= std::ssize(names)) count.most = kUnbounded;
  if (!rules_.is_dead(other) && count.least > std::ssize(required) + 1) {
    schema_.refuse(**std::ranges::max_element(
                       parts, {}, [](const Json* part) { return part->value("minProperties", 0); }),
                   "minProperties",
                   "cannot be enforced where a name that is not declared could be written twice");
  }
  return {literal(U"{"), members(declared, other, count), rules_.space(), literal(U"}")};
}

Item Values::other_members(const Parts& parts, const std::vector<std::string>& declared,
                           const std::optional<Automaton>& names) {
  static const Automaton kBareNames = matching(R"(^[^\x00-\x20"':{}][^:}]*$)");
  const auto is_closed = [](const Json* part) {
    return part->contains("additionalProperties") && (*part)["additionalProperties"] == false &&
           !part->contains("patternProperties");
  };
  if (std::ranges::any_of(parts, is_closed)) return rules_.add({});
  std::vector<std::u32string> taken(declared.size());
  std::ranges::transform(declared, taken.begin(), decoded);
  Automaton free = names.value_or(Automaton::of_length(0, kUnbounded)) - Automaton::of_words(taken);
  if (!quote_.empty()) free = free & kBareNames;
  const std::u32string mark = quote_.empty() ? U"\"" : U"";
  Alternatives alternatives;
  for (const auto& [keys, own] : schema_.other_properties(parts, free))
    alternatives.push_back(
        {literal(mark), rules_.texts(keys, spelling(), {literal(mark + U":")}), rules_.space(), value(own)});
  return rules_.add(std::move(alternatives));
}

Item Values::members(const std::vector<Member>& declared, const Item& other, Schema::Bounds count) {
  // rest[n] is what may follow once n members are written. Counting stops where nothing depends on it.
  const int top = count.most == kUnbounded ? std::max(1, count.least) : count.most;
  const auto one_more = [&](const Item& member, int written, const std::vector<Item>& then) -> Alternatives {
    if (written == count.most) return {};
    return {{literal(written > 0 ? U"," : U""), rules_.space(), member, then[std::min(written + 1, top)]}};
  };
  std::vector<Item> rest;
  for (int written = 0; written <= top; ++written) rest.push_back(rules_.reserve());
  for (int written = top; written >= 0; --written) {
    Alternatives alternatives = one_more(other, written, rest);
    if (written >= count.least) alternatives.emplace_back();
    rules_.define(rest[written], std::move(alternatives));
  }
  for (auto member = declared.rbegin(); member != declared.rend(); ++member) {
    for (int written = 0; written <= std::min<std::ptrdiff_t>(top, declared.rend() - member - 1); ++written) {
      Alternatives alternatives = one_more(member->item, written, rest);
      if (!member->required) alternatives.push_back({rest[written]});
      rest[written] = rules_.add(std::move(alternatives));
    }
  }
  return rest[0];
}

}  // namespace millrace::grammar
