#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "chat/parser.h"
#include "grammar/reply.h"

namespace millrace::text {

// How the reply to one request is written.
struct ReplyFormat {
  // When a grammar constrains the reply.
  enum class Enforcement {
    kNone,
    kInCalls,  // The model writes freely, until it goes wrong inside a call.
    kAlways,
  };
  // One way in which the reply may be written, with its parser.
  struct Form {
    std::shared_ptr<const chat::ChatParser> parser;  // The parser is null if the whole reply is plain text.
    grammar::ReplyShape shape;
  };

  std::vector<Form> forms{1};  // There are two forms if the reply may be either calls or an answer in JSON.
  Enforcement enforcement = Enforcement::kNone;
  std::string opening;  // The end of the prompt, which the parser reads before the reply.
  // The control tokens whose spelling is put into the reply's text, so that the parser sees them.
  std::set<Token> visible;
  std::map<std::string, std::shared_ptr<const Json>> parameters;  // The schema of each tool, by its name.
  std::vector<std::string> stops;
  bool drop_leading_space = false;
  bool ends_with_first_call = false;
};

}  // namespace millrace::text
