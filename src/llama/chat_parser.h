#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/types.h"
#include "llama/chat_syntax.h"

struct common_chat_params;

namespace millrace::llama {

struct ToolCall {
  std::string id;
  std::string name;
  std::string arguments;  // JSON.
};

struct Message {
  std::string role;
  std::string content;
  std::string thought;
  std::vector<ToolCall> calls;
  std::string name;
  std::string call_id;  // For the result of a call.
};

// Text, and which token begins at each of its bytes.
struct ReplyText {
  std::string bytes;
  std::vector<Token> starts;

  void append(std::string_view piece, Token token);
};

// Separates a reply's thought, text and calls. Any thread may use it.
class ChatParser {
 public:
  struct Parsed {
    Message message;
    bool fits = false;  // Otherwise some of the text is in no part of the message.
  };

  explicit ChatParser(const common_chat_params& applied);
  ~ChatParser();

  // `text` starts with what opened the reply. With `calls_as_text`, everything after the thought is content.
  [[nodiscard]] Parsed parse(const ReplyText& text, bool complete, bool calls_as_text) const;
  [[nodiscard]] const Syntax& syntax() const { return syntax_; }

 private:
  struct Parsers;
  std::unique_ptr<Parsers> parsers_;
  Syntax syntax_;
};

}  // namespace millrace::llama
