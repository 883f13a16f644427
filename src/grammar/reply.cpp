#include "grammar/reply.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <deque>

#include "base/error.h"
#include "base/types.h"
#include "grammar/pattern.h"
#include "grammar/values.h"

namespace millrace::grammar {
namespace {

using chat::Syntax;
using Kind = Syntax::Kind;
using Role = Syntax::Role;

// Finds and caches what lies under each node of a syntax.
class Outline {
 public:
  struct Facts {
    std::set<Role> roles;  // The roles at or under the node, outside any call.
    // Whether this is the smallest node that holds both a tool's name and its arguments.
    bool is_call = false;
    bool has_call = false;
    std::string tool;  // The first tool name under the node.
    // The argument names that the syntax spells out. An empty name stands for any other.
    std::set<std::string> arguments;

    [[nodiscard]] bool has_arguments() const {
      return roles.contains(Role::kArguments) || roles.contains(Role::kArgument);
    }
  };

  explicit Outline(const Syntax& syntax) : nodes_(syntax.nodes), facts_(nodes_.size()) {}

  const Facts& at(int id) {
    if (std::optional<Facts>& known = facts_[id]) return *known;
    facts_[id].emplace();  // This placeholder ends the recursion for a node that lies under itself.
    const Syntax::Node& node = nodes_[id];
    Facts facts{.roles = {node.role}, .has_call = node.role == Role::kToolName};
    if (node.role == Role::kToolName) facts.tool = text_of(id);
    if (node.role == Role::kArgumentName) facts.arguments = {text_of(id)};
    for (const int child : node.children) {
      const Facts& inner = at(child);
      facts.has_call |= inner.has_call;
      if (inner.is_call) continue;
      facts.roles.insert(inner.roles.begin(), inner.roles.end());
      if (facts.tool.empty()) facts.tool = inner.tool;
      facts.arguments.insert(inner.arguments.begin(), inner.arguments.end());
    }
    facts.is_call =
        node.kind == Kind::kSequence && facts.roles.contains(Role::kToolName) && facts.has_arguments();
    return facts_[id].emplace(std::move(facts));
  }

 private:
  [[nodiscard]] std::string text_of(int id) const {
    const Syntax::Node& node = nodes_[id];
    return node.kind == Kind::kSequence && node.children.size() == 1 ? text_of(node.children[0]) : node.text;
  }

  const std::vector<Syntax::Node>& nodes_;
  std::vector<std::optional<Facts>> facts_;
};

class Translator {
 public:
  Translator(Rules& rules, const Syntax& syntax, const ReplyShape& shape, const Markers& markers)
      : rules_(rules),
        syntax_(syntax),
        shape_(shape),
        markers_(markers),
        outline_(syntax),
        any_(rules, anything_, dialect()),
        any_object_(rules, object_, dialect()) {}

  Item whole() { return rule({}); }

 private:
  // An argument of a tool whose schema is enforced, in a format that writes each argument apart.
  struct Argument {
    Item name;
    Parts value;
    std::optional<Automaton> strings;  // The strings that the argument may be; empty if any string will do.
  };

  // A node, and what is known where it is used.
  struct Use {
    int node = 0;
    int call = -1;             // The node of the call that this node lies in.
    Values* strict = nullptr;  // The rules for the enclosing call's schema, if that is enforced.
    const Argument* argument = nullptr;

    auto operator<=>(const Use&) const = default;
    [[nodiscard]] Use of(int child) const { return {child, call, strict, argument}; }
  };

  [[nodiscard]] bool is_python_call() const { return std::ranges::count(syntax_.name_ends, "=") > 0; }
  [[nodiscard]] Dialect dialect() const {
    Dialect dialect{.quote = markers_.read(syntax_.quote), .any_order = true, .markers = markers_.in_strings};
    // A parser for arguments in JSON takes nothing else, whatever its template prints.
    if (!syntax_.name_ends.empty() || !syntax_.quote.empty()) dialect.python = shape_.python;
    dialect.python.of_structures |= is_python_call();
    return dialect;
  }
  [[nodiscard]] bool is_free() const { return shape_.content == ReplyShape::Content::kText; }
  bool has(int node, Role role) { return outline_.at(node).roles.contains(role); }

  Item rule(Use use) {
    const Outline::Facts& facts = outline_.at(use.node);
    const bool depends_on_call = facts.has_arguments() || !facts.arguments.empty();
    if (facts.is_call || (!depends_on_call && use.argument == nullptr)) use = {use.node};
    if (const auto known = known_.find(use); known != known_.end()) return known->second;
    const Item item = known_[use] = rules_.reserve();
    return rules_.define(item, facts.is_call ? call(use.node) : ways(use));
  }

  Alternatives call(int node) {
    const Outline::Facts& facts = outline_.at(node);
    const auto schema = shape_.tools.find(facts.tool);
    if (schema == shape_.tools.end()) return {};
    if (!schema->second) return ways({node, node});
    try {
      Values& values = strict_.try_emplace(facts.tool, rules_, *schema->second, dialect()).first->second;
      const Item item = rules_.add(ways({node, node, &values}));
      if (rules_.is_dead(item)) throw InputError("no arguments that this model can write fit its schema");
      return {{item}};
    } catch (const InputError& error) {
      throw InputError("the tool '{}': {}", facts.tool, error.what());
    }
  }

  Alternatives ways(const Use& use) {
    const Syntax::Node& node = syntax_.nodes[use.node];
    if (node.role == Role::kContent && !is_free()) return {shape_.answer ? Sequence{answer()} : Sequence()};
    if (node.role == Role::kToolName && !shape_.tools.contains(outline_.at(use.node).tool)) return {};
    if (node.role == Role::kArguments && syntax_.name_ends.empty() && is_whole_value(use.node))
      return {{object_of(use.strict != nullptr ? *use.strict : any_object_)}};
    if (const std::optional<Item> item = use.strict != nullptr ? strict_part(use) : loose_part(use))
      return {{*item}};

    switch (node.kind) {
      case Kind::kSequence:
        return {sequence(use)};
      case Kind::kChoice:
        return choice(use);
      case Kind::kRepeat:
        return repetition(use);
      case Kind::kText:
        return {text(node.text)};
      case Kind::kToken:
        return {{literal(markers_.read(node.text))}};
      case Kind::kCharacter:
        return {{one_of(common_to(node.ranges, text_characters()))}};
      case Kind::kSpace:
        return {{rules_.space()}};
      case Kind::kUntil:
        return {{free_text(Automaton::without(delimiters(node)))}};
      case Kind::kJson:
        return {{any_.value({})}};
      case Kind::kLookahead:
        break;
    }
    return {{}};
  }

  [[nodiscard]] bool is_whole_value(int id) const {
    const Syntax::Node& node = syntax_.nodes[id];
    return !syntax_.quote.empty() || node.kind == Kind::kJson ||
           (node.kind == Kind::kSequence && node.children.size() == 1 && is_whole_value(node.children[0]));
  }

  Item answer() {
    if (!answer_) answer_.emplace(rules_, *shape_.answer);
    return answer_->value(answer_->schema().whole());
  }

  Item object_of(Values& values) const {
    Parts parts = values.schema().whole();
    parts.push_back(&object_);
    return values.value(parts);
  }

  const Automaton& writable_names() {
    if (writable_names_) return *writable_names_;
    std::vector<std::u32string> ends;
    for (const std::string& end : syntax_.name_ends)
      ends.insert(ends.end(), {decoded(end), markers_.read(end)});
    // A name that began with a slash would make its opening tag a closing one.
    const Automaton shapes = matching(syntax_.nests_arguments ? R"(^[^/\s])" : R"(^\S)");
    return writable_names_.emplace(Automaton::without(ends) & shapes);
  }

  // Without a schema to enforce, an argument may have any name and any text. The arguments that the syntax
  // names are arrays or objects, and must be well formed. Returns nothing for a node that is translated by
  // its kind alone.
  std::optional<Item> loose_part(const Use& use) {
    const Role role = syntax_.nodes[use.node].role;
    if (role == Role::kValue && !is_python_call()) return any_.value({});
    if (role != Role::kArgumentName || !outline_.at(use.node).arguments.contains("")) return std::nullopt;
    const std::set<std::string>& named = outline_.at(use.call >= 0 ? use.call : use.node).arguments;
    const auto [names, is_new] = other_names_.try_emplace(named);
    if (is_new) {
      std::vector<std::u32string> taken(named.size());
      std::ranges::transform(named, taken.begin(), decoded);
      names->second = rules_.texts(writable_names() - Automaton::of_words(taken), Spelling::kAsTheyAre);
    }
    return names->second;
  }

  // With a schema, the syntax's list of arguments is replaced by the schema's, each of which is written as
  // the syntax writes an argument of any name. Returns nothing for a node that is translated by its kind
  // alone.
  std::optional<Item> strict_part(const Use& use) {
    const Syntax::Node& node = syntax_.nodes[use.node];
    if (use.argument == nullptr) return argument_list(use);
    if (node.role == Role::kArgumentName)
      return outline_.at(use.node).arguments.contains("") ? use.argument->name : dead_;
    if (node.role == Role::kValue)
      return use.strict->value(use.argument->value, !has(use.call, Role::kStringValue));
    if (node.role == Role::kStringValue) return unquoted_value(use);
    if (node.role == Role::kTolerated && use.argument->strings) return dead_;
    if (node.kind == Kind::kRepeat && node.least > 0 && syntax_.nests_arguments) return dead_;
    return std::nullopt;
  }

  // A list is a repetition of arguments, or else one argument and then a repetition with separators.
  std::optional<Item> argument_list(const Use& use) {
    const Syntax::Node& node = syntax_.nodes[use.node];
    if (!has(use.node, Role::kArgument)) return std::nullopt;
    if (node.kind == Kind::kRepeat && node.most == 1) return rule(use.of(node.children[0]));
    if (node.kind == Kind::kRepeat) return arguments(use, node.children[0], node.children[0]);
    const auto holds_argument = [&](int child) { return has(child, Role::kArgument); };
    if (node.kind == Kind::kSequence && node.children.size() == 2 &&
        std::ranges::all_of(node.children, holds_argument))
      return arguments(use, node.children[0], syntax_.nodes[node.children[1]].children.at(0));
    return std::nullopt;
  }

  Item arguments(const Use& use, int first_node, int later_node) {
    Values& values = *use.strict;
    const auto write = [&](const Values::Names& names, const Parts& value) -> Member {
      const Overloaded spell{[&](const std::string& name) {
                               return writable_names().holds(decoded(name)) ? literal(decoded(name)) : dead_;
                             },
                             [&](const Automaton& others) {
                               return rules_.texts(others & writable_names(), Spelling::kAsTheyAre);
                             }};
      const Argument& argument =
          arguments_.emplace_back(std::visit(spell, names), value, values.strings(value));
      return {rule({first_node, use.call, &values, &argument}),
              rule({later_node, use.call, &values, &argument})};
    };
    Alternatives alternatives;
    for (const Parts& one_case : values.cases(values.schema().whole())) {
      for (const Json* part : one_case) {
        for (const char* keyword : {"const", "enum"}) {
          if (part->contains(keyword))
            values.schema().refuse(*part, keyword,
                                   "cannot be enforced, since this model writes each argument apart");
        }
      }
      alternatives.push_back({values.members(one_case, write)});
    }
    return rules_.add(std::move(alternatives));
  }

  Item unquoted_value(const Use& use) {
    const Argument& argument = *use.argument;
    const int inner = syntax_.nodes[use.node].children[0];
    Alternatives alternatives{{argument.strings ? bounded_text(inner, *argument.strings) : rule({inner})}};
    if (has(use.call, Role::kValue)) return rules_.add(std::move(alternatives));
    for (const Parts& one_case : use.strict->cases(argument.value)) {
      const std::set<std::string> types = use.strict->schema().types(one_case);
      if (!types.contains("string") && (types.contains("array") || types.contains("object")))
        throw InputError(
            "this model writes arrays and objects as tags, in which a schema cannot be enforced");
    }
    alternatives.push_back({use.strict->value(argument.value, false)});
    return rules_.add(std::move(alternatives));
  }

  Item bounded_text(int node, const Automaton& allowed) {
    while (syntax_.nodes[node].kind == Kind::kSequence && !syntax_.nodes[node].children.empty())
      node = syntax_.nodes[node].children[0];
    if (syntax_.nodes[node].kind != Kind::kUntil)
      throw InputError("this model writes strings in a way that cannot be bounded");
    return rules_.texts(allowed & Automaton::without(delimiters(syntax_.nodes[node])), Spelling::kAsTheyAre);
  }

  Sequence sequence(const Use& use) {
    const std::vector<int>& children = syntax_.nodes[use.node].children;
    Sequence items;
    for (std::size_t index = 0; index < children.size(); ++index) {
      const Syntax::Node& child = syntax_.nodes[children[index]];
      // The syntax may let the marker that closes the reasoning be left out, but the parser would then take
      // the answer for more reasoning. So the grammar requires the marker.
      const bool closes_reasoning = !is_free() && index > 0 &&
                                    syntax_.nodes[children[index - 1]].role == Role::kReasoning &&
                                    child.kind == Kind::kRepeat && child.most == 1;
      items.push_back(rule(use.of(closes_reasoning ? child.children[0] : children[index])));
    }
    return items;
  }

  // Lookaheads are left out of a choice: they only let a parser tolerate a part that is left unclosed.
  Alternatives choice(const Use& use) {
    Alternatives alternatives;
    for (const int child : syntax_.nodes[use.node].children) {
      if (syntax_.nodes[child].kind != Kind::kLookahead) alternatives.push_back({rule(use.of(child))});
    }
    return alternatives;
  }

  Alternatives repetition(const Use& use) {
    const Syntax::Node& node = syntax_.nodes[use.node];
    const int child = node.children[0];
    const Item once = rule(use.of(child));
    if (shape_.answer && has(child, Role::kContent)) return {{once}};
    const bool is_idle = !is_free() && has(child, Role::kContent) && !has(child, Role::kReasoning) &&
                         !outline_.at(child).has_call;
    return {{rules_.repeat(once, node.least, is_idle ? std::max(node.least, 1) : node.most)}};
  }

  // A parser takes a marker's spelling from ordinary tokens too.
  Sequence text(const std::string& spelled) {
    const std::u32string marked = markers_.read(spelled);
    if (marked == decoded(spelled)) return {literal(marked)};
    return {rules_.add({{literal(marked)}, {literal(decoded(spelled))}})};
  }

  [[nodiscard]] std::vector<std::u32string> delimiters(const Syntax::Node& until) const {
    std::vector<std::u32string> all;
    for (const int delimiter : until.children) {
      std::u32string marked;
      std::u32string spelled;
      for (const int id : syntax_.nodes[delimiter].children) {
        const Syntax::Node& part = syntax_.nodes[id];
        marked += markers_.read(part.text);
        spelled += part.kind == Kind::kToken ? markers_.read(part.text) : decoded(part.text);
      }
      all.insert(all.end(), {marked, spelled});
    }
    std::erase(all, U"");
    return all;
  }

  Item free_text(const Automaton& automaton) {
    return rules_.texts(automaton, Spelling::kAsTheyAre, {}, text_and(markers_.visible));
  }

  Rules& rules_;
  const Syntax& syntax_;
  const ReplyShape& shape_;
  const Markers& markers_;
  Outline outline_;
  const Json anything_ = true;
  const Json object_ = {{"type", "object"}};
  const Item dead_ = rules_.add({});
  Values any_;
  Values any_object_;
  std::optional<Values> answer_;
  std::map<std::string, Values> strict_;
  std::deque<Argument> arguments_;
  std::optional<Automaton> writable_names_;
  // Rules for other argument names, keyed by the names that each rule leaves out.
  std::map<std::set<std::string>, Item> other_names_;
  std::map<Use, Item> known_;
};

}  // namespace

Item reply_rule(Rules& rules, const chat::Syntax& syntax, const ReplyShape& shape, const Markers& markers) {
  return Translator(rules, syntax, shape, markers).whole();
}

}  // namespace millrace::grammar
