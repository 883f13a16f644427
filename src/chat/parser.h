#pragma once

#include <limits>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/types.h"
#include "chat/syntax.h"

struct common_chat_params;

namespace millrace::chat {

// One argument of a call, in a format that writes each of them apart.
struct WrittenArgument {
  enum class Form {
    kText,     // Without quotes, so that only the tool's schema can tell the string "5" from a number.
    kString,   // Without quotes, but marked as a string by the markup around it.
    kLiteral,  // As in JSON or Python.
  };

  std::string name;
  std::string text;
  Form form = Form::kText;
  // The nested arguments, which take the place of `text` where a format nests its tags.
  std::vector<WrittenArgument> members;
  bool is_whole = false;
};

struct ToolCall {
  std::string id;
  std::string name;
  std::string arguments;  // JSON.
  // The arguments, if the format writes each one apart. The parser then leaves them here, and not in
  // `arguments`.
  std::vector<WrittenArgument> written;
  bool is_whole = false;  // Whether the parser has seen the end of the `written` arguments.
};

// Converts a Python or JSON literal to JSON. Any other text comes out as something that is not JSON.
std::string python_as_json(std::string_view literal);

struct Message {
  std::string role;
  std::string content;
  std::string reasoning;
  std::vector<ToolCall> calls;
  std::string name;
  std::string call_id;  // In a tool's result, the id of the call that it answers.
};

// Stands for a token that a parser need not tell from others.
inline constexpr Token kSomeText = std::numeric_limits<Token>::max();

// Text, and which token begins at each of its bytes.
struct ReplyText {
  std::string bytes;
  std::vector<Token> starts;

  void append(std::string_view piece, Token token);
  void append(const ReplyText& other, std::size_t begin = 0, std::size_t end = std::string::npos);
};

// Separates a reply's reasoning, text and tool calls. Any thread may use it.
class ChatParser {
 public:
  struct Parsed {
    Message message;
    bool fits = false;  // Whether the parser accounted for all of the text.
    // The byte offsets at which the last reasoning begins and ends, if no text or call follows it.
    std::optional<std::pair<std::size_t, std::size_t>> last_reasoning;
  };

  explicit ChatParser(const common_chat_params& applied);
  ~ChatParser();

  // `text` starts with what opened the reply. With `calls_as_text`, everything after the reasoning is
  // content.
  [[nodiscard]] Parsed parse(const ReplyText& text, bool complete, bool calls_as_text) const;
  [[nodiscard]] const Syntax& syntax() const { return syntax_; }
  [[nodiscard]] const ReplyText& reasoning_end() const { return reasoning_end_; }
  // The texts with which the calls may begin.
  [[nodiscard]] const std::set<std::string>& call_openings() const { return call_openings_; }

 private:
  struct Parsers;
  std::unique_ptr<Parsers> parsers_;
  Syntax syntax_;
  ReplyText reasoning_end_;
  std::set<std::string> call_openings_;
};

}  // namespace millrace::chat
