#pragma once

#include <limits>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/types.h"
#include "llama/chat_syntax.h"

struct common_chat_params;

namespace millrace::llama {

// One argument of a call, in a format that writes each of them apart.
struct WrittenArgument {
  enum class Form {
    kText,     // Without quotes, so that only the tool's schema can tell the string "5" from a number.
    kString,   // The same, but the markup around it calls it a string.
    kLiteral,  // As in JSON or Python.
  };

  std::string name;
  std::string text;
  Form form = Form::kText;
  std::vector<WrittenArgument> members;  // In place of the text, where a format nests its tags.
  bool is_whole = false;
};

struct ToolCall {
  std::string id;
  std::string name;
  std::string arguments;  // JSON.
  // A parser leaves these here, and not in `arguments`, if its format writes each argument apart.
  std::vector<WrittenArgument> written;
  bool is_whole = false;  // Whether the parser has seen the end of those.
};

// A literal of Python or JSON as JSON. What is neither comes out as something that is not JSON.
std::string python_as_json(std::string_view literal);

struct Message {
  std::string role;
  std::string content;
  std::string thought;
  std::vector<ToolCall> calls;
  std::string name;
  std::string call_id;  // For the result of a call.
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

// Separates a reply's thought, text and calls. Any thread may use it.
class ChatParser {
 public:
  struct Parsed {
    Message message;
    bool fits = false;  // Otherwise some of the text is in no part of the message.
    // The bytes at which a thought begins and ends, if no text or call follows it.
    std::optional<std::pair<std::size_t, std::size_t>> last_thought;
  };

  explicit ChatParser(const common_chat_params& applied);
  ~ChatParser();

  // `text` starts with what opened the reply. With `calls_as_text`, everything after the thought is content.
  [[nodiscard]] Parsed parse(const ReplyText& text, bool complete, bool calls_as_text) const;
  [[nodiscard]] const Syntax& syntax() const { return syntax_; }
  [[nodiscard]] const ReplyText& thought_end() const { return thought_end_; }
  // The texts with which the calls may begin.
  [[nodiscard]] const std::set<std::string>& call_openings() const { return call_openings_; }

 private:
  struct Parsers;
  std::unique_ptr<Parsers> parsers_;
  Syntax syntax_;
  ReplyText thought_end_;
  std::set<std::string> call_openings_;
};

}  // namespace millrace::llama
