// Describes one of llama.cpp's reply parsers as a Syntax, from which src/grammar makes a grammar.
#include <algorithm>
#include <map>

#include "chat/peg.h"

namespace millrace::chat {
namespace {

constexpr char32_t kLastCharacter = 0x10ffff;

void list_delimiters(const common_trie& trie, std::size_t node, Delimiter& path,
                     std::vector<Delimiter>& all) {
  if (trie.nodes[node].pattern >= 0) all.push_back(path);
  for (const auto& [symbol, child] : trie.nodes[node].children) {
    path.push_back(symbol);
    list_delimiters(trie, child, path, all);
    path.pop_back();
  }
}

// Translates each parser of a PEG into nodes of a Syntax.
class Describer {
 public:
  using Kind = Syntax::Kind;
  using Role = Syntax::Role;
  using Node = Syntax::Node;

  Describer(const Arena& arena, std::vector<Node>& nodes) : arena_(arena), nodes_(nodes) {}

  int place_of(ParserId id) {
    const auto [known, is_new] = places_.try_emplace(id, static_cast<int>(nodes_.size()));
    const int place = known->second;
    if (!is_new) return place;
    nodes_.emplace_back();
    Node node = std::visit([&](const auto& parser) { return describe(parser); }, arena_.get(id));
    nodes_[place] = std::move(node);
    return place;
  }

 private:
  int add(Node node) {
    nodes_.push_back(std::move(node));
    return static_cast<int>(nodes_.size()) - 1;
  }

  Node of(Kind kind, const std::vector<ParserId>& children) {
    Node node{kind};
    for (const ParserId child : children) {
      if (child != COMMON_PEG_INVALID_PARSER_ID) node.children.push_back(place_of(child));
    }
    return node;
  }

  static Node character(std::vector<std::pair<char32_t, char32_t>> ranges, bool negated) {
    if (!negated) return {.kind = Kind::kCharacter, .ranges = std::move(ranges)};
    Node node{Kind::kCharacter};
    std::ranges::sort(ranges);
    char32_t next = 0;
    for (const auto& [low, high] : ranges) {
      if (low > next) node.ranges.emplace_back(next, low - 1);
      next = std::max<char32_t>(next, high + 1);
    }
    node.ranges.emplace_back(next, kLastCharacter);
    return node;
  }

  // The parsers that take no text become empty nodes: the start, the end, and negative lookahead.
  template <typename Parser>
  static Node describe(const Parser& /*takes_no_text*/) {
    return {};
  }
  static Node describe(const common_peg_literal_parser& p) {
    return {.kind = Kind::kText, .text = p.literal};
  }
  static Node describe(const common_peg_token_parser& p) { return {.kind = Kind::kToken, .text = p.piece}; }
  static Node describe(const common_peg_and_parser& /*p*/) { return {Kind::kLookahead}; }
  static Node describe(const common_peg_space_parser& /*p*/) { return {Kind::kSpace}; }
  static Node describe(const common_peg_any_parser& /*p*/) { return character({}, true); }
  static Node describe(const common_peg_token_not_parser& /*p*/) { return character({}, true); }
  Node describe(const common_peg_sequence_parser& p) { return of(Kind::kSequence, p.children); }
  Node describe(const common_peg_choice_parser& p) { return of(Kind::kChoice, p.children); }
  Node describe(const common_peg_atomic_parser& p) { return of(Kind::kSequence, {p.child}); }
  Node describe(const common_peg_ref_parser& p) { return of(Kind::kSequence, {arena_.get_rule(p.name)}); }
  Node describe(const common_peg_schema_parser& p) { return of(Kind::kSequence, {p.child}); }
  Node describe(const common_peg_gbnf_parser& p) {
    return p.grammar.empty() ? Node{} : of(Kind::kSequence, {p.child});
  }
  Node describe(const common_peg_rule_parser& p) {
    return p.name == "json-value" ? Node{Kind::kJson} : of(Kind::kSequence, {p.child});
  }

  Node describe(const common_peg_repetition_parser& p) {
    return {
        .kind = Kind::kRepeat, .children = {place_of(p.child)}, .least = p.min_count, .most = p.max_count};
  }

  Node describe(const common_peg_chars_parser& p) {
    std::vector<std::pair<char32_t, char32_t>> ranges;
    ranges.reserve(p.ranges.size());
    for (const auto& range : p.ranges) ranges.emplace_back(range.start, range.end);
    return {.kind = Kind::kRepeat,
            .children = {add(character(ranges, p.negated))},
            .least = p.min_count,
            .most = p.max_count};
  }

  Node describe(const common_peg_string_parser& p) {
    const char32_t quote = static_cast<unsigned char>(p.delimiter);
    const int plain = add(character({{quote, quote}, {'\\', '\\'}}, true));
    Node escaped = character({{quote, quote}}, false);
    for (const char32_t c : std::u32string_view(U"\\/bfnrtu")) escaped.ranges.emplace_back(c, c);
    const int escape = add({.children = {add({.kind = Kind::kText, .text = "\\"}), add(escaped)}});
    return {.kind = Kind::kRepeat, .children = {add({.kind = Kind::kChoice, .children = {plain, escape}})}};
  }

  Node describe(const common_peg_until_parser& p) {
    Node node{p.include ? Kind::kChoice : Kind::kUntil};
    if (p.include) {
      for (const auto& branch : p.branches)
        node.children.push_back(add(of(Kind::kSequence, {branch.delimiter, branch.rest})));
      if (p.optional) node.children.push_back(add({}));
      return {.children = {place_of(p.content), add(node)}};
    }
    for (const Delimiter& delimiter : delimiters_of(p)) {
      std::vector<Node> parts;
      for (const common_trie::symbol symbol : delimiter) {
        if (parts.empty() || symbol.is_token() || parts.back().kind == Kind::kToken)
          parts.push_back({symbol.is_token() ? Kind::kToken : Kind::kText});
        parts.back().text += spelling_of(arena_, symbol);
      }
      Node whole;
      for (Node& part : parts) whole.children.push_back(add(std::move(part)));
      node.children.push_back(add(whole));
    }
    return node;
  }

  Node describe(const common_peg_tag_parser& p) {
    static const std::map<std::string_view, Role> kRoles = {
        {Tags::REASONING, Role::kReasoning},  {Tags::CONTENT, Role::kContent},
        {Tags::TOOL_NAME, Role::kToolName},   {Tags::TOOL_ARGS, Role::kArguments},
        {Tags::TOOL_ARG, Role::kArgument},    {Tags::TOOL_ARG_NAME, Role::kArgumentName},
        {Tags::TOOL_ARG_VALUE, Role::kValue}, {Tags::TOOL_ARG_STRING_VALUE, Role::kStringValue},
        {"tolerated", Role::kTolerated}};  // From cmake/llama/tool_arguments.patch.
    Node node = of(Kind::kSequence, {p.child});
    if (const auto role = kRoles.find(p.tag); role != kRoles.end()) node.role = role->second;
    return node;
  }

  const Arena& arena_;
  std::vector<Node>& nodes_;
  std::map<ParserId, int> places_;
};

}  // namespace

std::vector<Delimiter> delimiters_of(const common_peg_until_parser& until) {
  Delimiter path;
  std::vector<Delimiter> all;
  list_delimiters(until.matcher, 0, path, all);
  return all;
}

std::string spelling_of(const Arena& arena, common_trie::symbol symbol) {
  return symbol.is_token() ? arena.tokens().tokens.at(static_cast<Token>(symbol.value)).text
                           : common_unicode_cpt_to_utf8(symbol.value);
}

std::vector<Syntax::Node> describe_parser(const Arena& arena) {
  std::vector<Syntax::Node> nodes;
  Describer(arena, nodes).place_of(arena.root());
  return nodes;
}

}  // namespace millrace::chat
