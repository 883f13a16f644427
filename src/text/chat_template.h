#pragma once

#include <memory>
#include <string>

#include "text/chat_format.h"
#include "text/conversation.h"
#include "text/history.h"
#include "text/reply_format.h"
#include "text/tokenizer.h"

namespace millrace::text {

// Writes a conversation as a prompt, in which a marker that a message spells stays text. Any thread may use
// it.
class ChatTemplate {
 public:
  struct Prompt {
    std::vector<Token> tokens;
    ReplyFormat reply;
  };

  // Throws InputError unless the template can write a one-line conversation. The tokenizer must outlive it.
  ChatTemplate(ChatFormat format, const Tokenizer& tokenizer);

  // It stops soon after it has more than `most_tokens`. Throws InputError, and heeds the thread's Budget.
  [[nodiscard]] Prompt write(const Conversation& conversation, std::size_t most_tokens) const;
  [[nodiscard]] bool reads_calls() const {
    return (with_tools_ ? *with_tools_ : *usual_).habits.abilities.reads_calls;
  }

 private:
  struct Variant {
    Variant(const std::string& source, const llama::Chat::Vocabulary& vocabulary);

    llama::Chat chat;
    Habits habits;
    bool shows_schema;
  };

  [[nodiscard]] llama::ChatInput input_of(const Conversation& conversation, const Habits& habits) const;
  [[nodiscard]] std::string shielded(std::string_view text) const;
  [[nodiscard]] Json shielded(const Json& value) const;
  void reveal_markers(const llama::AppliedChat& applied, ReplyFormat& reply) const;

  ChatFormat format_;
  const Tokenizer& tokenizer_;
  std::unique_ptr<Variant> usual_;
  std::unique_ptr<Variant> with_tools_;
  bool replies_are_plain_ = false;  // Without tools, a reply has no thought and no wrapping.
};

}  // namespace millrace::text
