#include "text/prefixes.h"

#include <algorithm>

#include "base/budget.h"

namespace millrace::text {
namespace {

// The tokens in which two prompts begin alike, less the last, which another text might merge with its own.
std::size_t common_tokens(std::span<const Token> one, std::span<const Token> other) {
  const auto count = static_cast<std::size_t>(std::ranges::mismatch(one, other).in1 - one.begin());
  return count - std::min<std::size_t>(count, 1);
}

bool is_assistants(const Message& message) { return message.role == "assistant"; }

}  // namespace

int system_tokens(const ChatTemplate& chat, const Conversation& conversation,
                  std::span<const Token> prompt) try {
  if (std::ranges::any_of(conversation.messages, is_assistants)) return 0;
  Conversation other = conversation;
  const auto is_system = [](const Message& message) { return message.role == "system"; };
  other.messages.erase(std::ranges::find_if_not(other.messages, is_system), other.messages.end());
  if (other.messages.empty() && other.tools.empty()) return 0;
  other.messages.push_back({"user", "~"});
  return static_cast<int>(common_tokens(prompt, chat.write(other, prompt.size()).tokens));
} catch (const OverBudget&) {
  throw;
} catch (const InputError&) {
  return 0;
}

std::vector<Token> next_prompt_start(const ChatTemplate& chat, Conversation conversation, Message reply,
                                     std::size_t most_tokens) {
  std::vector<Message>& messages = conversation.messages;
  // A client that has left the reasoning out of earlier replies will do so again.
  const auto has_reasoning = [](const Message& message) { return !message.reasoning.empty(); };
  if (std::ranges::any_of(messages, is_assistants) && std::ranges::none_of(messages, has_reasoning))
    reply.reasoning.clear();

  const auto prompt_with = [&, earlier = messages.size()](char unknown) {
    messages.resize(earlier);
    for (int index = 0; ToolCall& call : reply.calls) call.id = std::format("{}{:08}", unknown, index++);
    messages.push_back(reply);
    for (const ToolCall& call : reply.calls)
      messages.push_back({.role = "tool", .content = {unknown}, .name = call.name, .call_id = call.id});
    if (reply.calls.empty()) messages.push_back({"user", {unknown}});
    return chat.write(conversation, most_tokens).tokens;
  };
  std::vector<Token> tokens = prompt_with('a');
  tokens.resize(common_tokens(tokens, prompt_with('7')));
  return tokens;
}

}  // namespace millrace::text
