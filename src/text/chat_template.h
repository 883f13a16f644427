#pragma once

#include <optional>
#include <string>

#include "base/json.h"
#include "text/chat_format.h"
#include "text/jinja/template.h"
#include "text/tool_calls.h"

namespace millrace::text {

// Writes a conversation as the prompt that transformers' apply_chat_template gives. Any thread may use it.
class ChatTemplate {
 public:
  // Throws InputError unless the template can write a one-line conversation.
  explicit ChatTemplate(ChatFormat format);

  // `messages` have a string `role` and `content`, and their tool calls have `arguments` as values, not text.
  // `tools` is an array or null; `variables` is an object of further names for the template, or null.
  // A template that knows no tools is told of them in the system message. Throws InputError.
  [[nodiscard]] std::string render(const Json& messages, const Json& tools, const Json& variables) const;

  [[nodiscard]] const ChatFormat& format() const { return format_; }
  // How the model writes a call; empty if its template uses a way that we cannot read.
  [[nodiscard]] const std::optional<ToolSyntax>& tool_syntax() const { return tool_syntax_; }

 private:
  [[nodiscard]] std::string run(const Json& messages, const Json& tools, const Json& variables) const;
  void learn_tool_syntax();

  ChatFormat format_;
  jinja::Template template_;
  bool knows_tools_ = false;
  std::optional<ToolSyntax> tool_syntax_;
};

}  // namespace millrace::text
