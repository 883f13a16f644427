#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "grammar/reply.h"
#include "llama/chat_parser.h"

namespace millrace::text {

// How the reply to one request is written.
struct ReplyFormat {
  enum class Enforcement {
    kNone,
    kInCalls,  // The model writes freely, until it goes wrong inside a call.
    kAlways,
  };
  struct Form {
    std::shared_ptr<const llama::ChatParser> parser;  // Null if the whole reply is its text.
    grammar::ReplyShape shape;
  };

  std::vector<Form> forms{1};  // Two if it may be either calls or an answer in JSON.
  Enforcement enforcement = Enforcement::kNone;
  std::string opening;      // The end of the prompt, where parsers begin.
  std::set<Token> visible;  // Control tokens that count as their spelling.
  std::map<std::string, std::shared_ptr<const Json>> parameters;  // The schema of each tool, by its name.
  std::vector<std::string> stops;
  bool drop_leading_space = false;
  bool ends_with_first_call = false;
};

}  // namespace millrace::text
