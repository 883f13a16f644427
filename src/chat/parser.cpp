#include "chat/parser.h"

#include <algorithm>
#include <set>

#include "base/text.h"
#include "chat/peg.h"

namespace millrace::chat {
namespace {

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

// Some of llama.cpp's parsers let a tool call end the reasoning, which would hand the client a call that the
// model was only considering.
void keep_calls_out_of_reasonings(Arena& arena) {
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

std::vector<ReplyText> texts_that_end(Arena& arena, std::string_view tag) {
  std::vector<ReplyText> texts;
  for_text_under(arena, tag, [&](const common_peg_until_parser& until) {
    for (const Delimiter& delimiter : delimiters_of(until)) {
      ReplyText& text = texts.emplace_back();
      for (const common_trie::symbol symbol : delimiter)
        text.append(spelling_of(arena, symbol),
                    symbol.is_token() ? static_cast<Token>(symbol.value) : kSomeText);
    }
  });
  return texts;
}

}  // namespace

void ReplyText::append(std::string_view piece, Token token) {
  if (piece.empty()) return;
  bytes += piece;
  starts.push_back(token);
  starts.resize(bytes.size(), LLAMA_TOKEN_NULL);
}

void ReplyText::append(const ReplyText& other, std::size_t begin, std::size_t end) {
  end = std::min(end, other.bytes.size());
  bytes.append(other.bytes, begin, end - begin);
  starts.insert(starts.end(), other.starts.begin() + static_cast<std::ptrdiff_t>(begin),
                other.starts.begin() + static_cast<std::ptrdiff_t>(end));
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
  keep_calls_out_of_reasonings(usual);
  syntax_.name_ends = accept_any_argument_name(usual);
  if (const std::vector<ReplyText> ends = texts_that_end(usual, Tags::REASONING); !ends.empty())
    reasoning_end_ = ends.front();
  for (const ReplyText& end : texts_that_end(usual, Tags::CONTENT)) {
    if (!trim(end.bytes).empty()) call_openings_.emplace(trim(end.bytes));
  }
  parsers_->without_calls = usual;
  // Where reasoning and content share one parser, it is left alone: a message's end closes both, and calls
  // are messages of their own.
  std::set<const common_peg_until_parser*> of_reasonings;
  for_text_under(parsers_->without_calls, Tags::REASONING,
                 [&](const auto& until) { of_reasonings.insert(&until); });
  for_text_under(parsers_->without_calls, Tags::CONTENT, [&](common_peg_until_parser& until) {
    if (!of_reasonings.contains(&until)) until = {};
  });
  syntax_.nodes = describe_parser(usual);
  syntax_.nests_arguments = applied.format == COMMON_CHAT_FORMAT_PEG_MINIMAX_M3;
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
    Parsed parsed{message_of(parsers_->format, context, result)};
    const common_peg_ast_node* last_text = nullptr;
    context.ast.visit(result, [&](const common_peg_ast_node& node) {
      if (node.tag == Tags::CONTENT || node.tag == Tags::REASONING) last_text = &node;
    });
    const bool ends_in_reasoning = last_text != nullptr && last_text->tag == Tags::REASONING;
    if (ends_in_reasoning && parsed.message.calls.empty())
      parsed.last_reasoning = {last_text->start, last_text->end};
    std::size_t used = result.end;
    if (complete && result.need_more_input() && parsed.message.calls.empty()) {
      // The reply may have ended in text that could have become a call.
      const std::size_t without_content = calls_as_text ? used : 0;
      used = last_text == nullptr || ends_in_reasoning ? without_content : last_text->end;
    }
    parsed.fits = trim(std::string_view(text.bytes).substr(used)).empty();
    return parsed;
  } catch (const std::exception&) {
    return {};  // The text is nested too deeply, or is not UTF-8.
  }
}

}  // namespace millrace::chat
