#pragma once

#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "model/model_file.h"
#include "text/added_tokens.h"

struct llama_model;
struct llama_vocab;

namespace millrace::text {

// A model's vocabulary. Any thread may use it. Every Token passed in is below size().
class Tokenizer {
 public:
  // Options for encode().
  struct Reading {
    // Whether to add the tokens that the model expects around a document, such as BOS.
    bool add_special = false;
    bool was_shielded = false;  // Whether the text has been through AddedTokens::shielded().
    // Encoding stops soon after it has more tokens than this.
    std::size_t most = std::numeric_limits<std::size_t>::max();
  };
  // The tokens that mark the parts of a fill-in-the-middle prompt.
  struct Infill {
    Token prefix;
    Token suffix;
    Token middle;
  };

  // An added token whose spelling occurs in `templates` counts as a marker. Throws InputError.
  Tokenizer(const model::ModelFile& model, std::string_view templates);

  // Tokenizes `text`, and recognises the added tokens written in it. The time is linear in the text's length,
  // and the work heeds the thread's Budget.
  [[nodiscard]] std::vector<Token> encode(std::string_view text, Reading reading) const;

  // The bytes that a token adds to a reply: none for most control tokens.
  [[nodiscard]] const std::string& piece(Token token) const { return pieces_[token]; }
  // Returns the token's piece, or for a control token its spelling.
  [[nodiscard]] std::string spelling(Token token) const;
  // The text that `tokens` were made from.
  [[nodiscard]] std::string decode(const std::vector<Token>& tokens) const;

  [[nodiscard]] int size() const { return static_cast<int>(pieces_.size()); }
  [[nodiscard]] const AddedTokens& added() const { return added_; }
  [[nodiscard]] const std::vector<Token>& stop_tokens() const { return stop_tokens_; }
  // The spellings of bos_token, pad_token and so on, by the names that a template knows them by.
  [[nodiscard]] const std::map<std::string, std::string>& named() const { return named_; }
  [[nodiscard]] std::optional<Token> bos() const;
  [[nodiscard]] bool adds_bos() const;
  // Whether the tokenizer puts a space before a text's first word, as SentencePiece does. That space is not
  // part of the text.
  [[nodiscard]] bool adds_leading_space() const;
  // Empty unless the model can fill in the middle of a text.
  [[nodiscard]] std::optional<Infill> infill() const;

 private:
  void read_tokens(const model::Metadata& metadata, std::string_view templates);
  void read_names(const model::Metadata& metadata);
  void encode_run(std::string_view text, std::size_t most, std::vector<Token>& tokens) const;
  [[nodiscard]] std::pair<std::size_t, std::size_t> safe_cut(std::string_view text,
                                                             const std::vector<Token>& tokens) const;

  std::unique_ptr<llama_model, void (*)(llama_model*)> model_;
  const llama_vocab* vocab_ = nullptr;
  bool composes_accents_ = false;
  // Which runs of text get a space before them; see import::Vocabulary::space_prefix.
  std::string space_prefix_;
  AddedTokens added_;
  std::vector<std::string> pieces_;
  std::vector<Token> stop_tokens_;
  std::map<std::string, std::string> named_;
};

}  // namespace millrace::text
