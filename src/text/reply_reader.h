#pragma once

#include <span>
#include <string>
#include <vector>

#include "text/arguments.h"
#include "text/detokenizer.h"
#include "text/reply_format.h"
#include "text/tokenizer.h"

namespace millrace::text {

// What one read() adds to a reply. The model wrote the reasoning first, then the text, then the calls.
struct Delta {
  // A piece of one tool call's arguments.
  struct Call {
    int index = 0;
    std::string name;  // The tool's name, which is set only in the delta where the call begins.
    std::string arguments;
  };

  std::string reasoning;
  std::string text;
  std::vector<Call> calls;
};

// Turns a reply's tokens into its reasoning, text and calls. The deltas add up to the same result, however
// the reply is cut into tokens and however often read() is called.
class ReplyReader {
 public:
  // Whether the reply is still being written, was ended by the model, or was cut off.
  enum class End { kNotYet, kWhole, kCutOff };
  // Where a reply is relative to its calls. At kPastCalls, the rest of the reply can only be text.
  enum class Place { kOutsideCalls, kInCall, kPastCalls };

  // `format` and `tokenizer` must outlive the reader.
  ReplyReader(const ReplyFormat& format, const Tokenizer& tokenizer);

  void push(Token token);
  // Adds what is now certain to `delta`.
  void read(Delta& delta, End end);

  // Returns where the reply would be after the tokens in `coming`. It counts as in a call if a call has begun
  // by then, or begins with `next`.
  [[nodiscard]] Place place_of(std::span<const Token> coming, Token next) const;
  // Returns the stop string that ended the reply, or an empty string.
  [[nodiscard]] const std::string& stop() const { return detokenizer_.stop(); }
  [[nodiscard]] bool is_over() const { return has_spare_call_ || !stop().empty(); }
  [[nodiscard]] int reasoning_tokens() const;
  [[nodiscard]] int calls() const { return static_cast<int>(given_.calls.size()); }

 private:
  [[nodiscard]] std::string piece_of(Token token) const;
  void replace_broken_characters(bool complete);
  [[nodiscard]] bool may_be_in_a_marker();
  [[nodiscard]] chat::Message parse(End end);
  void type_arguments(std::vector<chat::ToolCall>& calls);
  void find_calls_in_reasoning(chat::ChatParser::Parsed& parsed, End end);
  [[nodiscard]] chat::ChatParser::Parsed parse_as_calls(std::size_t reasoning_start, std::size_t begin,
                                                        std::size_t end, bool complete) const;
  [[nodiscard]] bool are_deliverable(std::vector<chat::ToolCall>& calls);
  void give_calls(std::vector<chat::ToolCall>& calls, Delta& delta, End end);

  const ReplyFormat& format_;
  const Tokenizer& tokenizer_;
  Detokenizer detokenizer_;
  chat::ReplyText reply_;  // The reply so far. Without a parser, it holds only what has not been read.
  std::size_t opening_bytes_ = 0;
  std::size_t whole_bytes_ = 0;   // How many of the reply's first bytes are known to be valid UTF-8.
  std::size_t fitted_bytes_ = 0;  // The reply's length when it last fitted the parser's syntax.
  // The reply's length when it last failed to parse for a reason other than an unfinished marker.
  std::size_t unfit_bytes_ = 0;
  // Before this offset, the reasoning is known to hold no start of calls that could end the reply.
  std::size_t mere_reasoning_bytes_ = 0;
  std::map<std::string, ArgumentTyper> typers_;  // The typer of each tool, by the tool's name.
  chat::Message given_;
  bool has_spare_call_ = false;
  double next_parse_s_ = 0;
};

}  // namespace millrace::text
