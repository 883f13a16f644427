#pragma once

#include <optional>
#include <string>
#include <vector>

#include "api/request.h"
#include "text/detokenizer.h"
#include "text/tokenizer.h"

namespace millrace::api {

// One element of a reply's "choices", built as its tokens arrive. It runs for every token, so it appends to
// strings that keep their room and builds no JSON values.
class ChoiceWriter {
 public:
  // `request` and `tokenizer` outlive it.
  ChoiceWriter(const Request& request, const text::Tokenizer& tokenizer, int index, std::string echo);

  void add(const sample::Choice& choice);
  // A stop string has come, or the one tool call that was allowed.
  [[nodiscard]] bool complete() const { return detokenizer_.stopped() || had_last_call(); }
  void finish(bool out_of_tokens, const std::vector<std::string>& route);

  // Appends the JSON of what has been added since the last call.
  void write(std::string& json);

 private:
  [[nodiscard]] bool had_last_call() const { return calls_made_ > 0 && !request_.several_calls; }
  void separate_calls(bool last);
  void add_logprobs(const sample::Choice& choice);
  void write_message(std::string& json);
  void write_logprobs(std::string& json);

  const Request& request_;
  const text::Tokenizer& tokenizer_;
  int index_;
  text::Detokenizer detokenizer_;
  std::optional<text::ToolCallParser> parser_;
  bool written_ = false;
  int calls_made_ = 0;
  std::size_t characters_ = 0;

  // Not yet written. All but the first two are JSON, lists without their brackets.
  std::string fresh_;
  std::string text_;
  std::string calls_;
  std::string ending_;
  std::string tokens_;
  std::string token_logprobs_;
  std::string top_logprobs_;
  std::string offsets_;
};

// Letters and digits that no other id will have.
std::string random_id(int length);

}  // namespace millrace::api
