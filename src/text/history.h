#pragma once

#include <string>
#include <vector>

#include "grammar/python_spellings.h"
#include "llama/chat.h"
#include "text/conversation.h"

// Clients send conversations that a model's template would refuse, or write with parts left out.
namespace millrace::text {

// What a template can write.
struct Habits {
  enum class Ids { kAny, kNineCharacters, kNamed };

  llama::Chat::Abilities abilities;
  bool writes_without_tools = true;
  bool has_system_turn = true;
  bool has_later_system_turns = true;
  Ids ids = Ids::kAny;
  grammar::PythonSpellings python;
};

Habits learn_habits(const llama::Chat& chat, const std::string& source);

// The same conversation in a form that the template can write. If it knows no tools, it is told of them in
// text.
void suit_to_habits(llama::ChatInput& input, const Habits& habits);

// Some templates refuse a history unless the user and the assistant take turns, or unless each result follows
// its call. This joins turns and adds short ones. Without `with_calls`, calls and results become plain text.
void alternate_turns(llama::ChatInput& input, bool with_calls);

// Some templates fail on a valid schema, such as one with a list of types. This gives each tool a flat schema
// that they can all print, and moves the real one into its description.
void simplify_tools(llama::ChatInput& input);

}  // namespace millrace::text
