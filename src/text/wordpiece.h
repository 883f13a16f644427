#pragma once

#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "model/metadata.h"
#include "text/added_tokens.h"

namespace millrace::text {

// BERT's tokenizer, which gives the ids that Hugging Face's `tokenizers` gives. llama.cpp's own keeps only
// the first letter of a Korean syllable, drops the vowel signs of Indic scripts and spells out words of any
// length. Any thread may use it.
class WordPiece {
 public:
  explicit WordPiece(const model::Metadata& metadata, Token unknown);

  // Tokenizes `text`, but stops soon after it has more than `most` tokens. The work heeds the thread's
  // Budget.
  [[nodiscard]] std::vector<Token> encode(std::string_view text, std::size_t most) const;

 private:
  [[nodiscard]] std::string normalized(std::string_view text) const;
  void add_words(std::string_view text, std::size_t most, std::vector<Token>& tokens) const;
  void add_word(std::string_view word, std::vector<Token>& tokens) const;

  Token unknown_;
  bool lowers_;
  bool strips_accents_;
  bool splits_chinese_;
  // A piece that starts a word has U+2581 before it, as in the GGUF.
  std::unordered_map<std::string, Token> pieces_;
  std::size_t longest_piece_ = 0;
  AddedTokens added_as_written_;
  AddedTokens added_normalized_;
};

}  // namespace millrace::text
