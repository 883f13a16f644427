#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "base/json.h"
#include "grammar/python_spellings.h"
#include "grammar/rules.h"
#include "llama/chat_syntax.h"

namespace millrace::grammar {

// What a reply may hold besides a thought.
struct ReplyShape {
  enum class Content { kText, kNone, kJson };

  Content content = Content::kText;
  std::shared_ptr<const Json> answer;  // The schema, for kJson.
  // Those that may be called, each with the schema to enforce, or null for any arguments.
  std::map<std::string, std::shared_ptr<const Json>> tools;
  PythonSpellings python;  // Those that the template uses in a call.
};

struct Markers {
  std::function<std::u32string(std::string_view)> read;  // Text, with each marker in it as its one character.
  Characters visible;                                    // Those that may come in free text.
  Characters in_strings;  // Those of them that a JSON string can hold without escapes.
};

// The replies of that shape that the syntax's parser reads rightly. Throws InputError for a schema that is
// invalid or cannot be enforced.
Item reply_rule(Rules& rules, const llama::Syntax& syntax, const ReplyShape& shape, const Markers& markers);

}  // namespace millrace::grammar
