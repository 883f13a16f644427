#pragma once

#include <memory>
#include <string>

#include "text/chat_format.h"
#include "text/conversation.h"
#include "text/history.h"
#include "text/reply_format.h"
#include "text/tokenizer.h"

namespace millrace::text {

// Writes a conversation as a prompt. If a message spells out a marker, the spelling stays ordinary text. Any
// thread may use this class.
class ChatTemplate {
 public:
  // A prompt's tokens, with the format in which the reply to it must be read.
  struct Prompt {
    std::vector<Token> tokens;
    ReplyFormat reply;
  };

  // Throws InputError unless the template can write a one-line conversation. The tokenizer must outlive this
  // object.
  ChatTemplate(ChatFormat format, const Tokenizer& tokenizer);

  // Writes the prompt, but stops soon after it has more than `most_tokens` tokens. Throws InputError, and
  // heeds the thread's Budget.
  [[nodiscard]] Prompt write(const Conversation& conversation, std::size_t most_tokens) const;
  [[nodiscard]] bool reads_calls() const {
    return (with_tools_ ? *with_tools_ : *usual_).habits.abilities.reads_calls;
  }

 private:
  // One compiled template and its capabilities. A model may have a second template for conversations with
  // tools.
  struct Variant {
    Variant(const std::string& source, const chat::Chat::Vocabulary& vocabulary);

    chat::Chat chat;
    TemplateCapabilities habits;
    bool shows_schema;
  };

  [[nodiscard]] chat::ChatInput input_of(const Conversation& conversation,
                                         const TemplateCapabilities& habits) const;
  [[nodiscard]] std::string shielded(std::string_view text) const;
  [[nodiscard]] Json shielded(const Json& value) const;
  void reveal_markers(const chat::AppliedChat& applied, ReplyFormat& reply) const;

  ChatFormat format_;
  const Tokenizer& tokenizer_;
  std::unique_ptr<Variant> usual_;
  std::unique_ptr<Variant> with_tools_;
  bool replies_are_plain_ = false;  // Whether a reply without tools has no reasoning and no wrapping.
};

}  // namespace millrace::text
