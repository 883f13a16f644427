#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/types.h"
#include "model/embedding_model.h"
#include "text/wordpiece.h"

struct llama_model;

namespace millrace::text {

// Makes the inputs of an embedding or reranking model. Any thread may use it. Users' text never becomes a
// control token. A text longer than `most` tokens is cut soon after that many, so the time is bounded.
class PassageTokenizer {
 public:
  explicit PassageTokenizer(const model::EmbeddingModel& model);

  [[nodiscard]] int size() const;
  [[nodiscard]] std::vector<Token> encode(std::string_view text, std::size_t most) const;
  // The tokens that the model expects before and after a single text.
  [[nodiscard]] const std::vector<Token>& before() const { return before_; }
  [[nodiscard]] const std::vector<Token>& after() const { return after_; }
  // These add what the model expects around a text, and around a query and a document.
  [[nodiscard]] Passage frame(const std::vector<Token>& text) const;
  [[nodiscard]] Passage frame(const std::vector<Token>& query, const std::vector<Token>& document) const;

 private:
  [[nodiscard]] std::vector<Token> tokenize(std::string_view text, bool is_own) const;

  std::unique_ptr<llama_model, void (*)(llama_model*)> model_;
  std::optional<WordPiece> wordpiece_;
  std::string prompt_;  // The model's prompt, which goes before every text.
  std::vector<Token> before_;
  std::vector<Token> after_;
  std::vector<Token> before_pair_;
  std::vector<Token> between_;
  std::vector<Token> after_pair_;
};

}  // namespace millrace::text
