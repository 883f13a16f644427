#pragma once

#include <span>

#include "text/chat_template.h"

// The parts of a prompt that later prompts will repeat. Templates differ too much to reason about, so each is
// found by writing two prompts and comparing them. Both functions heed the thread's Budget.
namespace millrace::text {

// How many of the prompt's tokens are the system prompt and the tools. This is worked out only for a
// conversation's first turn, and is 0 for the others, and if the template refuses.
int system_tokens(const ChatTemplate& chat, const Conversation& conversation, std::span<const Token> prompt);

// The tokens with which the next prompt will begin if the client sends `reply` back, followed by its calls'
// results or else by a user's message. Throws InputError.
std::vector<Token> next_prompt_start(const ChatTemplate& chat, Conversation conversation, Message reply,
                                     std::size_t most_tokens);

}  // namespace millrace::text
