#include "text/wordpiece.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>

#include "base/budget.h"
#include "text/utf8.h"

namespace millrace::text {
namespace {

using Character = utf8proc_int32_t;

constexpr std::string_view kWordStart = "\u2581";
constexpr std::size_t kLongestWord = 100;  // A word of more characters than this becomes the unknown token.
constexpr int kAddedTokenType = 4;         // The value of LLAMA_TOKEN_TYPE_USER_DEFINED in llama_token_type.

// Takes the first character off `text`.
Character take_character(std::string_view& text) {
  Character character = 0;
  const utf8proc_ssize_t bytes =
      utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text), &character);
  text.remove_prefix(std::max<utf8proc_ssize_t>(bytes, 1));
  return bytes > 0 ? character : U'\ufffd';
}

void append(std::string& text, Character character) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  text.append(bytes.begin(), bytes.begin() + utf8proc_encode_char(character, bytes.data()));
}

bool is_space(Character character) {
  return character == '\t' || character == '\n' || character == '\r' ||
         utf8proc_category_string(character)[0] == 'Z';
}

bool is_invisible(Character character) {
  const utf8proc_category_t category = utf8proc_category(character);
  return category == UTF8PROC_CATEGORY_CC || category == UTF8PROC_CATEGORY_CF ||
         category == UTF8PROC_CATEGORY_CO || character == U'\ufffd';
}

bool is_punctuation(Character character) {
  return character < 128 ? std::ispunct(character) != 0 : utf8proc_category_string(character)[0] == 'P';
}

bool is_chinese(Character character) {
  constexpr std::array<std::pair<Character, Character>, 7> kBlocks = {{{0x3400, 0x4DBF},
                                                                       {0x4E00, 0x9FFF},
                                                                       {0xF900, 0xFAFF},
                                                                       {0x20000, 0x2A6DF},
                                                                       {0x2A700, 0x2B81F},
                                                                       {0x2B920, 0x2CEAF},
                                                                       {0x2F800, 0x2FA1F}}};
  return std::ranges::any_of(
      kBlocks, [&](const auto& block) { return block.first <= character && character <= block.second; });
}

}  // namespace

WordPiece::WordPiece(const model::Metadata& metadata, Token unknown)
    : unknown_(unknown),
      lowers_(metadata.flag("tokenizer.ggml.normalizer.lowercase", true)),
      strips_accents_(metadata.flag("tokenizer.ggml.normalizer.strip_accents", lowers_)),
      splits_chinese_(metadata.flag("millrace.wordpiece.splits_chinese", true)) {
  const std::vector<std::string_view> spellings = metadata.texts("tokenizer.ggml.tokens");
  for (Token token = 0; token < std::ssize(spellings); ++token) {
    pieces_[std::string(spellings[token])] = token;
    longest_piece_ = std::max(longest_piece_, spellings[token].size());
  }

  // A model that Millrace imported lists which added tokens are matched before the text is normalised, and
  // which after. Other converters only mark added tokens by their type.
  const auto listed = [&](const std::string& key, bool normalizes) {
    std::vector<AddedToken> added;
    for (const Token token : metadata.has(key) ? metadata.integers(key) : std::vector<Token>()) {
      if (token < 0 || token >= std::ssize(spellings))
        metadata.refuse(key, "holds a token that the model lacks");
      added.push_back({.token = token});
    }
    const std::string types_key = "tokenizer.ggml.token_type";
    if (normalizes && !metadata.has(key) && metadata.has(types_key)) {
      const std::vector<std::int32_t> types = metadata.integers(types_key);
      for (Token token = 0; token < std::min(std::ssize(types), std::ssize(spellings)); ++token) {
        if (types[token] == kAddedTokenType) added.push_back({.token = token});
      }
    }
    for (AddedToken& one : added) {
      std::string_view spelling = spellings[one.token];
      if (spelling.starts_with(kWordStart)) spelling.remove_prefix(kWordStart.size());
      one.spelling = normalizes ? normalized(spelling) : spelling;
    }
    std::erase_if(added, [](const AddedToken& one) { return one.spelling.empty(); });
    return AddedTokens(std::move(added));
  };
  added_as_written_ = listed("millrace.wordpiece.added_as_written", false);
  added_normalized_ = listed("millrace.wordpiece.added_normalized", true);
}

std::string WordPiece::normalized(std::string_view text) const {
  std::string result;
  while (!text.empty()) {
    const Character character = take_character(text);
    if (is_space(character)) {
      result += ' ';
      continue;
    }
    if (is_invisible(character)) continue;
    std::array<Character, 4> parts{character};  // No canonical decomposition is longer than four characters.
    const utf8proc_ssize_t count =
        strips_accents_
            ? utf8proc_decompose_char(character, parts.data(), parts.size(), UTF8PROC_DECOMPOSE, nullptr)
            : 1;
    const bool stands_alone = splits_chinese_ && is_chinese(character);
    if (stands_alone) result += ' ';
    for (const Character part : std::span(parts).first(count)) {
      if (strips_accents_ && utf8proc_category(part) == UTF8PROC_CATEGORY_MN) continue;
      append(result, lowers_ ? utf8proc_tolower(part) : part);
      // İ is the only capital letter whose lower case is two characters.
      if (lowers_ && part == U'İ') append(result, U'\u0307');
    }
    if (stands_alone) result += ' ';
  }
  return result;
}

// Takes the longest piece each time. A word that cannot be spelled to its end is unknown as a whole.
void WordPiece::add_word(std::string_view word, std::vector<Token>& tokens) const {
  if (word.empty()) return;
  Budget::check();
  if (count_characters(word) > kLongestWord) return tokens.push_back(unknown_);
  const std::size_t before = tokens.size();
  for (std::string rest = std::string(kWordStart).append(word); !rest.empty();) {
    const std::size_t shortest = tokens.size() == before ? kWordStart.size() + 1 : 1;
    std::string piece = rest.substr(0, longest_piece_);
    while (piece.size() >= shortest && !pieces_.contains(piece)) piece.pop_back();
    if (piece.size() < shortest) {
      tokens.resize(before);
      return tokens.push_back(unknown_);
    }
    tokens.push_back(pieces_.at(piece));
    rest.erase(0, piece.size());
  }
}

// Splits `text` into words and adds their tokens. A space ends a word, and each punctuation mark is a word of
// its own.
void WordPiece::add_words(std::string_view text, std::size_t most, std::vector<Token>& tokens) const {
  std::size_t word_start = 0;
  std::size_t end = 0;
  for (std::string_view rest = text; !rest.empty() && tokens.size() <= most;) {
    const std::size_t here = end;
    const Character character = take_character(rest);
    end = text.size() - rest.size();
    if (character != ' ' && !is_punctuation(character)) continue;
    add_word(text.substr(word_start, here - word_start), tokens);
    if (character != ' ') add_word(text.substr(here, end - here), tokens);
    word_start = end;
  }
  add_word(text.substr(word_start, end - word_start), tokens);
}

std::vector<Token> WordPiece::encode(std::string_view text, std::size_t most) const {
  std::vector<Token> tokens;
  const auto add_token = [&](const AddedToken& added) {
    tokens.push_back(added.token);
    return tokens.size() <= most;
  };
  const auto add_normalized = [&](std::string_view run, bool /*continues*/) {
    add_words(run, most, tokens);
    return tokens.size() <= most;
  };
  const auto add_written = [&](std::string_view run, bool /*continues*/) {
    added_normalized_.split(normalized(run), false, add_normalized, add_token);
    return tokens.size() <= most;
  };
  added_as_written_.split(text, false, add_written, add_token);
  return tokens;
}

}  // namespace millrace::text
