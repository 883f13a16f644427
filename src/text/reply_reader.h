#pragma once

#include <span>
#include <string>
#include <vector>

#include "text/arguments.h"
#include "text/detokenizer.h"
#include "text/reply_format.h"
#include "text/tokenizer.h"

namespace millrace::text {

// What has been added to a reply. Its parts were written in this order.
struct Delta {
  struct Call {
    int index = 0;
    std::string name;  // Only where the call begins.
    std::string arguments;
  };

  std::string thought;
  std::string text;
  std::vector<Call> calls;
};

// Turns a reply's tokens into its thought, text and calls. What it gives out adds up to the same, however the
// reply is cut into tokens and however often it is asked.
class ReplyReader {
 public:
  enum class End { kNotYet, kWhole, kCutOff };
  enum class Place { kOutsideCalls, kInCall, kPastCalls };  // Past: the rest of the reply can only be text.

  // Both must outlive it.
  ReplyReader(const ReplyFormat& format, const Tokenizer& tokenizer);

  void push(Token token);
  // Adds what is now certain to `delta`.
  void read(Delta& delta, End end);

  // Where the reply is once `coming` has been pushed, with or without one more token.
  [[nodiscard]] Place place_of(std::span<const Token> coming, Token next) const;
  [[nodiscard]] const std::string& stop() const {
    return detokenizer_.stop();
  }  // The stop string that has come.
  [[nodiscard]] bool is_over() const { return has_spare_call_ || !stop().empty(); }
  [[nodiscard]] int thought_tokens() const;
  [[nodiscard]] int calls() const { return static_cast<int>(given_.calls.size()); }

 private:
  [[nodiscard]] std::string piece_of(Token token) const;
  void replace_broken_characters(bool complete);
  [[nodiscard]] bool may_be_in_a_marker();
  [[nodiscard]] llama::Message parse(End end);
  void type_arguments(std::vector<llama::ToolCall>& calls);
  void find_calls_in_thought(llama::ChatParser::Parsed& parsed, End end);
  [[nodiscard]] llama::ChatParser::Parsed parse_as_calls(std::size_t thought_start, std::size_t begin,
                                                         std::size_t end, bool complete) const;
  [[nodiscard]] bool are_deliverable(std::vector<llama::ToolCall>& calls);
  void give_calls(std::vector<llama::ToolCall>& calls, Delta& delta, End end);

  const ReplyFormat& format_;
  const Tokenizer& tokenizer_;
  Detokenizer detokenizer_;
  llama::ReplyText reply_;  // Without a parser, only what has not been read.
  std::size_t opening_bytes_ = 0;
  std::size_t whole_bytes_ = 0;                  // Those that are known to be UTF-8.
  std::size_t fitted_bytes_ = 0;                 // The reply's length when the parser last took all of it.
  std::size_t unfit_bytes_ = 0;                  // Its length when it was last found not to fit for good.
  std::size_t mere_thought_bytes_ = 0;           // No calls that could end the reply begin before this.
  std::map<std::string, ArgumentTyper> typers_;  // By tool.
  llama::Message given_;
  bool has_spare_call_ = false;
  double next_parse_s_ = 0;
};

}  // namespace millrace::text
