#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/types.h"

struct llama_model;
struct llama_vocab;

namespace millrace::text {

// A model's vocabulary, from its GGUF file. Any thread may use it. Every Token passed in is below size().
class Tokenizer {
 public:
  explicit Tokenizer(const std::filesystem::path& gguf);  // Throws InputError.

  // Special tokens written in `text` are recognised. `add_special` adds those that the model expects around a
  // document, such as its beginning.
  [[nodiscard]] std::vector<Token> encode(std::string_view text, bool add_special) const;

  // The bytes that a token adds to a reply: none for a control token.
  [[nodiscard]] const std::string& piece(Token token) const { return pieces_[token]; }
  // The same, but a control token is spelled out.
  [[nodiscard]] std::string spelling(Token token) const;

  [[nodiscard]] int size() const { return static_cast<int>(pieces_.size()); }
  [[nodiscard]] const std::vector<std::string>& pieces() const { return pieces_; }
  [[nodiscard]] std::size_t longest_token_bytes() const { return longest_token_bytes_; }
  [[nodiscard]] const std::vector<Token>& stop_tokens() const { return stop_tokens_; }
  [[nodiscard]] std::optional<Token> bos() const;
  [[nodiscard]] std::optional<Token> eos() const;
  [[nodiscard]] bool adds_bos() const;
  // SentencePiece writes a space before the first word of a text, which is not part of it.
  [[nodiscard]] bool adds_leading_space() const;
  // The model's Jinja chat template; empty if it has none.
  [[nodiscard]] std::string chat_template() const;

 private:
  [[nodiscard]] std::string with_space_prefixes(std::string_view text) const;

  std::unique_ptr<llama_model, void (*)(llama_model*)> model_;
  const llama_vocab* vocab_ = nullptr;
  bool composes_accents_ = false;
  std::string prepend_scheme_;
  std::vector<std::string> added_tokens_;
  std::vector<std::string> pieces_;
  std::vector<Token> stop_tokens_;
  std::size_t longest_token_bytes_ = 1;
};

}  // namespace millrace::text
