#include "llama/chat_parser.h"

#include <algorithm>
#include <map>

#include "base/text.h"
#include "chat-peg-parser.h"

namespace millrace::llama {
namespace {

using Arena = common_peg_arena;
using ParserId = common_peg_parser_id;
using Tags = common_chat_peg_builder;

constexpr char32_t kLastCharacter = 0x10ffff;

// Calls `change` for the parser that takes the free text under each use of `tag`.
template <typename Change>
void for_text_under(Arena& arena, std::string_view tag, const Change& change) {
  for (ParserId id = 0; id < arena.size(); ++id) {
    const auto* tagged = std::get_if<common_peg_tag_parser>(&arena.get(id));
    if (tagged == nullptr || tagged->tag != tag) continue;
    ParserId inner = tagged->child;
    while (const auto* rule = std::get_if<common_peg_rule_parser>(&arena.get(inner))) inner = rule->child;
    if (auto* until = std::get_if<common_peg_until_parser>(&arena.get(inner))) change(*until);
  }
}

using Delimiter = std::vector<common_trie::symbol>;

void list_delimiters(const common_trie& trie, std::size_t node, Delimiter& path,
                     std::vector<Delimiter>& all) {
  if (trie.nodes[node].pattern >= 0) all.push_back(path);
  for (const auto& [symbol, child] : trie.nodes[node].children) {
    path.push_back(symbol);
    list_delimiters(trie, child, path, all);
    path.pop_back();
  }
}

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

// Some of llama.cpp's parsers let a call end a thought, which would hand the client a call that was only a
// draft.
void keep_calls_out_of_thoughts(Arena& arena) {
  for_text_under(arena, Tags::REASONING, [&](common_peg_until_parser& until) {
    common_trie ends;
    for (const Delimiter& delimiter : delimiters_of(until)) {
      std::string text;
      for (const common_trie::symbol symbol : delimiter) text += lower(spelling_of(arena, symbol));
      const auto mentions = [&](const char* word) { return text.find(word) != std::string::npos; };
      if (std::ranges::none_of(std::array{"tool", "call", "function"}, mentions)) ends.insert(delimiter);
    }
    if (ends.nodes.size() > 1) until.matcher = std::move(ends);
  });
}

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

  // The start, the end, and what must not follow.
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
        {Tags::REASONING, Role::kThought},
        {Tags::CONTENT, Role::kContent},
        {Tags::TOOL_NAME, Role::kToolName},
        {Tags::TOOL_ARGS, Role::kArguments},
        {Tags::TOOL_ARG, Role::kArgument},
        {Tags::TOOL_ARG_NAME, Role::kArgumentName},
        {Tags::TOOL_ARG_VALUE, Role::kValue},
        {Tags::TOOL_ARG_STRING_VALUE, Role::kStringValue},
        {common_chat_peg_minimax_m3_mapper::TOOL_ARG_OBJECT, Role::kNestedValue},
        {common_chat_peg_minimax_m3_mapper::TOOL_ARG_ARRAY, Role::kNestedValue}};
    Node node = of(Kind::kSequence, {p.child});
    if (const auto role = kRoles.find(p.tag); role != kRoles.end()) node.role = role->second;
    return node;
  }

  const Arena& arena_;
  std::vector<Node>& nodes_;
  std::map<ParserId, int> places_;
};

Message message_of(common_chat_format format, const common_peg_ast_arena& tree,
                   const common_peg_parse_result& result) {
  common_chat_msg found;
  if (format == COMMON_CHAT_FORMAT_PEG_GEMMA4) {
    common_chat_peg_gemma4_mapper(found).from_ast(tree, result);
  } else if (format == COMMON_CHAT_FORMAT_PEG_MINIMAX_M3) {
    common_chat_peg_minimax_m3_mapper(found).from_ast(tree, result);
  } else {
    common_chat_peg_mapper(found).from_ast(tree, result);
  }
  Message message{.content = std::move(found.content), .thought = std::move(found.reasoning_content)};
  for (common_chat_tool_call& call : found.tool_calls)
    message.calls.push_back({.name = std::move(call.name), .arguments = std::move(call.arguments)});
  return message;
}

}  // namespace

void ReplyText::append(std::string_view piece, Token token) {
  if (piece.empty()) return;
  bytes += piece;
  starts.push_back(token);
  starts.resize(bytes.size(), LLAMA_TOKEN_NULL);
}

struct ChatParser::Parsers {
  common_chat_format format;
  Arena usual;
  Arena without_calls;
};

ChatParser::ChatParser(const common_chat_params& applied)
    : parsers_(std::make_unique<Parsers>(applied.format, applied.parser)) {
  Arena& usual = parsers_->usual;
  if (usual.empty()) usual = build_chat_peg_parser([](Tags& p) { return p.content(p.rest()); });
  keep_calls_out_of_thoughts(usual);
  parsers_->without_calls = usual;
  // Where a thought and the content share one parser, a message's end closes both, and calls are messages.
  std::set<const common_peg_until_parser*> of_thoughts;
  for_text_under(parsers_->without_calls, Tags::REASONING,
                 [&](const auto& until) { of_thoughts.insert(&until); });
  for_text_under(parsers_->without_calls, Tags::CONTENT, [&](common_peg_until_parser& until) {
    if (!of_thoughts.contains(&until)) until = {};
  });
  Describer(usual, syntax_.nodes).place_of(usual.root());
  if (applied.format == COMMON_CHAT_FORMAT_PEG_GEMMA4) syntax_.quote = "<|\"|>";
}

ChatParser::~ChatParser() = default;

ChatParser::Parsed ChatParser::parse(const ReplyText& text, bool complete, bool calls_as_text) const {
  common_peg_parse_context context(text.bytes, text.starts,
                                   COMMON_PEG_PARSE_FLAG_LENIENT | (complete ? COMMON_PEG_PARSE_FLAG_COMPLETE
                                                                             : COMMON_PEG_PARSE_FLAG_NONE));
  try {
    const common_peg_parse_result result =
        (calls_as_text ? parsers_->without_calls : parsers_->usual).parse(context);
    if (result.fail()) return {};
    Parsed parsed{message_of(parsers_->format, context.ast, result)};
    std::size_t used = result.end;
    if (complete && result.need_more_input() && parsed.message.calls.empty()) {
      // It may have ended in what could have become a call.
      std::optional<std::size_t> content_end;
      context.ast.visit(result, [&](const common_peg_ast_node& node) {
        if (node.tag == Tags::CONTENT) content_end = node.end;
        if (node.tag == Tags::REASONING) content_end.reset();
      });
      used = content_end.value_or(calls_as_text ? used : 0);
    }
    parsed.fits = trim(std::string_view(text.bytes).substr(used)).empty();
    return parsed;
  } catch (const std::exception&) {
    return {};  // Nested too deeply, or not UTF-8.
  }
}

}  // namespace millrace::llama
