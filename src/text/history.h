#pragma once

#include <string>
#include <vector>

#include "chat/chat.h"
#include "grammar/python_spellings.h"
#include "text/conversation.h"

// Clients send conversations that a model's template would refuse, or would write with parts left out. The
// functions here rewrite such conversations to suit the template.
namespace millrace::text {

// What a template can write.
struct TemplateCapabilities {
  // The ids that the template needs for calls: any, exactly nine characters, or "functions.NAME:INDEX".
  enum class Ids { kAny, kNineCharacters, kNamed };

  chat::Chat::Abilities abilities;
  bool writes_without_tools = true;
  bool has_system_turn = true;
  bool has_later_system_turns = true;
  Ids ids = Ids::kAny;
  grammar::PythonSpellings python;
};

TemplateCapabilities learn_capabilities(const chat::Chat& chat, const std::string& source);

// Rewrites the conversation into a form that the template can write. If the template has no place for tools,
// they are described to the model in text.
void suit_to_capabilities(chat::ChatInput& input, const TemplateCapabilities& habits);

// Some templates refuse a history unless the user and the assistant take turns, or unless each result follows
// its call. This merges consecutive turns of one role, and inserts short filler turns. Without `with_calls`,
// calls and results become plain text.
void alternate_turns(chat::ChatInput& input, bool with_calls);

// Some templates fail on a valid schema, such as one with a list of types. This gives each tool a flat schema
// that they can all print, and moves the real one into its description.
void simplify_tools(chat::ChatInput& input);

}  // namespace millrace::text
