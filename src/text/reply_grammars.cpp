#include "text/reply_grammars.h"

#include <algorithm>

#include "base/error.h"
#include "grammar/values.h"
#include "text/utf8.h"

namespace millrace::text {

ReplyGrammars::ReplyGrammars(const Tokenizer& tokenizer) : tokenizer_(tokenizer) {
  char32_t next = grammar::kFirstMarker;
  for (const AddedToken& added : tokenizer.added().all()) {
    if (added.is_marker && next < grammar::kLastCharacter) markers_[added.token] = next++;
  }
}

// Decodes `text`, with each marker replaced by the single character that stands for it in grammars. Stop
// tokens are left out, because a stop token ends the reply and so is never matched as part of it.
std::u32string ReplyGrammars::with_markers(std::string_view text) const {
  std::u32string marked;
  while (!text.empty()) {
    const AddedToken* added = tokenizer_.added().at_start_of(text);
    const auto marker = added != nullptr ? markers_.find(added->token) : markers_.end();
    std::size_t length = 1;
    if (marker != markers_.end()) {
      length = added->spelling.size();
      if (std::ranges::count(tokenizer_.stop_tokens(), added->token) == 0) marked += marker->second;
    } else {
      while (length < text.size() && (text[length] & 0xC0) == 0x80) ++length;
      marked += grammar::decoded(text.substr(0, length));
    }
    text.remove_prefix(length);
  }
  return marked;
}

const grammar::Compiler& ReplyGrammars::compiler() const {
  if (tokenizer_.stop_tokens().empty()) throw InputError("this model has no token with which to end a reply");
  std::call_once(made_, [&] {
    const char marker_byte = grammar::encoded({&grammar::kFirstMarker, 1})[0];
    std::vector<std::string> pieces;
    for (Token token = 0; token < tokenizer_.size(); ++token) {
      const std::string& piece = tokenizer_.piece(token);
      const auto marker = markers_.find(token);
      // Any other token that has the first byte of a marker's character is blanked, so that it cannot imitate
      // a marker.
      pieces.push_back(marker != markers_.end()                       ? grammar::encoded({&marker->second, 1})
                       : piece.find(marker_byte) == std::string::npos ? piece
                                                                      : "");
    }
    compiler_.emplace(pieces, tokenizer_.stop_tokens());
  });
  return compiler_.value();  // NOLINT(bugprone-unchecked-optional-access)
}

grammar::Matcher ReplyGrammars::compile(const ReplyFormat& format) const {
  grammar::Markers markers{[this](std::string_view text) { return with_markers(text); }};
  for (const auto& [token, character] : markers_) {
    if (tokenizer_.piece(token).empty() && !format.visible.contains(token)) continue;
    markers.visible.emplace_back(character, character);
    const std::string spelled = tokenizer_.spelling(token);
    const bool needs_escapes = json_string(spelled).size() != spelled.size() + 2;
    if (!needs_escapes && std::ranges::count(tokenizer_.stop_tokens(), token) == 0)
      markers.in_strings.emplace_back(character, character);
  }
  grammar::Rules rules;
  grammar::Alternatives forms;
  for (const auto& [parser, shape] : format.forms) {
    if (parser) {
      forms.push_back({reply_rule(rules, parser->syntax(), shape, markers)});
    } else {
      grammar::Values values(rules, *shape.answer);
      forms.push_back({values.value(values.schema().whole())});
    }
  }
  const std::string ebnf = rules.ebnf(rules.add(std::move(forms)));
  if (ebnf.empty()) throw InputError("no value fits the schema");
  grammar::Matcher matcher = compiler().compile(ebnf);
  if (!matcher.accept(with_markers(format.opening)))
    throw InputError("it does not fit the message that the reply continues");
  return matcher;
}

}  // namespace millrace::text
