#include "grammar/reply.h"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "base/error.h"
#include "grammar/values.h"

namespace millrace::grammar {
namespace {

using llama::Syntax;
using Kind = Syntax::Kind;
using Role = Syntax::Role;

// What lies under each node of a syntax.
class Outline {
 public:
  struct Facts {
    std::set<Role> roles;  // Outside any call.
    bool is_call = false;  // The smallest node that holds both a tool's name and its arguments.
    bool has_call = false;
    std::string tool;      // The first such name,
    std::string argument;  // and the first of an argument.

    [[nodiscard]] bool has_arguments() const {
      return roles.contains(Role::kArguments) || roles.contains(Role::kArgument);
    }
  };

  explicit Outline(const Syntax& syntax) : nodes_(syntax.nodes), facts_(nodes_.size()) {}

  const Facts& at(int id) {
    if (std::optional<Facts>& known = facts_[id]) return *known;
    facts_[id].emplace();  // For a node that lies under itself.
    const Syntax::Node& node = nodes_[id];
    Facts facts{.roles = {node.role}, .has_call = node.role == Role::kToolName};
    if (node.role == Role::kToolName) facts.tool = text_of(id);
    if (node.role == Role::kArgumentName) facts.argument = text_of(id);
    for (const int child : node.children) {
      const Facts& inner = at(child);
      facts.has_call |= inner.has_call;
      if (inner.is_call) continue;
      facts.roles.insert(inner.roles.begin(), inner.roles.end());
      if (facts.tool.empty()) facts.tool = inner.tool;
      if (facts.argument.empty()) facts.argument = inner.argument;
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

// A tool whose arguments are held to its schema.
struct StrictTool {
  StrictTool(Rules& rules, const Json& schema, const std::u32string& quote) : values(rules, schema, quote) {}

  Values values;
  // Where each argument has tags of its own:
  Parts object;
  std::vector<std::string> required;  // In the schema's order.
};

class Translator {
 public:
  Translator(Rules& rules, const Syntax& syntax, const ReplyShape& shape, const Markers& markers)
      : rules_(rules),
        syntax_(syntax),
        shape_(shape),
        markers_(markers),
        outline_(syntax),
        any_(rules, anything_),
        any_object_(rules, object_) {}

  Item whole() { return rule({}); }

 private:
  // A node, and what is known where it is used.
  struct Use {
    int node = 0;
    StrictTool* tool = nullptr;
    int argument = -1;  // Its node.
    int first = 0;      // It must hold just the tool's required arguments from `first` to `end`.
    int end = 0;

    auto operator<=>(const Use&) const = default;
    [[nodiscard]] Use of(int child) const { return {child, tool, argument, first, end}; }
  };

  [[nodiscard]] bool is_free() const { return shape_.content == ReplyShape::Content::kText; }
  bool has(int node, Role role) { return outline_.at(node).roles.contains(role); }

  Item rule(Use use) {
    const Outline::Facts& facts = outline_.at(use.node);
    if (facts.is_call || !(facts.has_arguments() || use.argument >= 0)) {
      if (use.first != use.end) return dead_;
      use = {use.node};
    }
    if (const auto known = known_.find(use); known != known_.end()) return known->second;
    const Item item = known_[use] = rules_.reserve();
    return rules_.define(item, facts.is_call ? call(use.node) : ways(use));
  }

  Alternatives call(int node) {
    const Outline::Facts& facts = outline_.at(node);
    const auto schema = shape_.tools.find(facts.tool);
    if (schema == shape_.tools.end()) return {};
    if (!schema->second) return ways({node});
    try {
      const auto [place, is_new] =
          strict_.try_emplace(facts.tool, rules_, *schema->second, markers_.read(syntax_.quote));
      StrictTool& tool = place->second;
      if (facts.roles.contains(Role::kNestedValue))
        throw InputError(
            "this model writes arrays and objects as tags, in which a schema cannot be enforced");
      if (is_new && facts.roles.contains(Role::kArgument)) read_arguments(tool);
      const Item item = rules_.add(ways({node, &tool, -1, 0, static_cast<int>(tool.required.size())}));
      if (rules_.is_dead(item)) throw InputError("no arguments that this model can write fit its schema");
      return {{item}};
    } catch (const InputError& error) {
      throw InputError("the tool '{}': {}", facts.tool, error.what());
    }
  }

  static void read_arguments(StrictTool& tool) {
    Schema& schema = tool.values.schema();
    const std::vector<Parts> cases = tool.values.cases(schema.whole());
    constexpr std::string_view kWhy = "cannot be enforced, since this model writes each argument apart";
    for (const Json* part : cases.empty() ? Parts() : cases[0]) {
      for (const char* keyword :
           {"anyOf", "oneOf", "const", "enum", "minProperties", "maxProperties", "propertyNames"}) {
        if (part->contains(keyword)) schema.refuse(*part, keyword, kWhy);
      }
    }
    if (cases.empty()) throw InputError("no value fits its schema");
    tool.object = cases[0];
    const std::set<std::string> required = schema.required_names(tool.object);
    tool.required = schema.declared_names(tool.object);
    std::erase_if(tool.required, [&](const std::string& name) { return !required.contains(name); });
  }

  Alternatives ways(Use use) {
    const Syntax::Node& node = syntax_.nodes[use.node];
    if (node.role == Role::kContent && !is_free()) return {shape_.answer ? Sequence{answer()} : Sequence()};
    if (node.role == Role::kToolName && !shape_.tools.contains(outline_.at(use.node).tool)) return {};
    if (node.role == Role::kArguments && !has(use.node, Role::kArgument)) {
      if (use.tool != nullptr && is_whole_value(use.node)) return {{object_of(*use.tool)}};
      if (is_whole_value(use.node) && syntax_.quote.empty())
        return {{any_object_.value(any_object_.schema().whole())}};
    }
    if (use.tool != nullptr && node.role == Role::kArgument) {
      const std::vector<std::string>& required = use.tool->required;
      const auto place = std::ranges::find(required, outline_.at(use.node).argument) - required.begin();
      if (place == std::ssize(required) ? use.first != use.end : place != use.first || place + 1 != use.end)
        return {};
      use = {use.node, use.tool, use.node};
    }
    if (use.argument >= 0 && (node.role == Role::kValue || node.role == Role::kStringValue))
      return {{argument(use)}};

    switch (node.kind) {
      case Kind::kSequence:
        return {sequence(use, 0)};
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

  Item object_of(StrictTool& tool) const {
    Parts parts = tool.values.schema().whole();
    parts.push_back(&object_);
    return tool.values.value(parts);
  }

  Item argument(const Use& use) {
    Values& values = use.tool->values;
    const Parts parts = values.schema().property(use.tool->object, outline_.at(use.argument).argument);
    if (syntax_.nodes[use.node].role == Role::kValue)
      return values.value(parts, !has(use.argument, Role::kStringValue));
    const std::optional<Automaton> allowed = values.strings(parts);
    int inner = use.node;
    while (syntax_.nodes[inner].kind == Kind::kSequence && !syntax_.nodes[inner].children.empty())
      inner = syntax_.nodes[inner].children[0];
    if (!allowed) return rule({syntax_.nodes[use.node].children[0]});
    std::vector<std::u32string> ends = delimiters(syntax_.nodes[inner]);
    if (syntax_.nodes[inner].kind != Kind::kUntil)
      throw InputError("this model writes strings in a way that cannot be bounded");
    return rules_.texts(*allowed & Automaton::without(ends), Spelling::kAsTheyAre);
  }

  // The node's children from `index` on.
  Sequence sequence(const Use& use, std::size_t index) {
    const std::vector<int>& children = syntax_.nodes[use.node].children;
    Sequence items;
    for (; index < children.size(); ++index) {
      const int child = children[index];
      if (use.first != use.end && outline_.at(child).has_arguments() && !outline_.at(child).is_call) break;
      // What closes a thought may be left out for a parser, but then it would take the answer for more
      // thought.
      const bool closes_thought =
          !is_free() && index > 0 && syntax_.nodes[children[index - 1]].role == Role::kThought &&
          syntax_.nodes[child].kind == Kind::kRepeat && syntax_.nodes[child].most == 1;
      items.push_back(rule({closes_thought ? syntax_.nodes[child].children[0] : child, use.tool, use.argument,
                            use.first, use.first}));
    }
    if (use.first == use.end) return items;
    if (index == children.size()) return {dead_};
    const auto [rest, is_new] = rests_.try_emplace({use, index});
    if (is_new) {
      Alternatives splits;
      for (int middle = use.first; middle <= use.end; ++middle) {
        const Item head = rule({children[index], use.tool, use.argument, use.first, middle});
        if (rules_.is_dead(head)) continue;
        Sequence& split =
            splits.emplace_back(sequence({use.node, use.tool, use.argument, middle, use.end}, index + 1));
        split.insert(split.begin(), head);
      }
      rest->second = rules_.add(std::move(splits));
    }
    items.push_back(rest->second);
    return items;
  }

  // A lookahead lets a parser bear with a part that is left unclosed.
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
    const Item plain = rule({child, use.tool, use.argument, use.first, use.first});
    if (use.first == use.end) {
      if (shape_.answer && has(child, Role::kContent)) return {{plain}};
      const bool is_idle = !is_free() && has(child, Role::kContent) && !has(child, Role::kThought) &&
                           !outline_.at(child).has_call;
      return {{rules_.repeat(plain, node.least, is_idle ? std::max(node.least, 1) : node.most)}};
    }
    if (node.most == 1) return {{rule(use.of(child))}};
    Alternatives alternatives;
    for (int middle = use.first + 1; middle <= use.end; ++middle) {
      const Item head = rule({child, use.tool, use.argument, use.first, middle});
      if (!rules_.is_dead(head))
        alternatives.push_back({rules_.repeat(plain, 0, kUnbounded), head,
                                rule({use.node, use.tool, use.argument, middle, use.end})});
    }
    return alternatives;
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
    Characters alphabet = text_characters();
    alphabet.insert(alphabet.end(), markers_.visible.begin(), markers_.visible.end());
    return rules_.texts(automaton, Spelling::kAsTheyAre, {}, alphabet);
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
  std::map<std::string, StrictTool> strict_;
  std::map<Use, Item> known_;
  std::map<std::pair<Use, std::size_t>, Item> rests_;
};

}  // namespace

Item reply_rule(Rules& rules, const llama::Syntax& syntax, const ReplyShape& shape, const Markers& markers) {
  return Translator(rules, syntax, shape, markers).whole();
}

}  // namespace millrace::grammar
