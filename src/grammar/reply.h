#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "base/json.h"
#include "chat/syntax.h"
#include "grammar/python_spellings.h"
#include "grammar/rules.h"

namespace millrace::grammar {

// What a reply may hold besides its reasoning.
struct ReplyShape {
  enum class Content { kText, kNone, kJson };

  Content content = Content::kText;
  std::shared_ptr<const Json> answer;  // The answer's schema, if `content` is kJson.
  // The tools that may be called, by name, each with the schema to enforce, or null to allow any arguments.
  std::map<std::string, std::shared_ptr<const Json>> tools;
  PythonSpellings python;  // The Python spellings that the template uses in a call.
};

// How a model's markers, the tokens that give a conversation its structure, appear in a grammar.
struct Markers {
  // Decodes text, turning each marker in it into that marker's one character.
  std::function<std::u32string(std::string_view)> read;
  Characters visible;     // The markers that may come in free text.
  Characters in_strings;  // The visible markers that a JSON string can hold without escapes.
};

// Returns a rule for the replies of this shape that the syntax's parser reads correctly. Throws InputError
// for a schema that is invalid or cannot be enforced.
Item reply_rule(Rules& rules, const chat::Syntax& syntax, const ReplyShape& shape, const Markers& markers);

}  // namespace millrace::grammar
