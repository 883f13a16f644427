#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "api/options.h"
#include "sample/params.h"
#include "text/grammar.h"
#include "text/text_model.h"
#include "text/tool_calls.h"

namespace millrace::api {

enum class Endpoint { kCompletions, kChat };

struct Prompt {
  std::vector<Token> tokens;
  int max_tokens = 1;
  std::string echo;  // Text that leads the reply.
};

// A request that is checked, tokenized and ready to run.
struct Request {
  Endpoint endpoint = Endpoint::kCompletions;
  std::vector<Prompt> prompts;
  int choices_per_prompt = 1;
  sample::Params sampling;
  std::vector<Token> stop_tokens;
  std::vector<std::string> stops;
  bool drop_leading_space = false;
  bool stream = false;
  bool include_usage = false;

  std::vector<std::string> tool_names;  // Those that the reply may call.
  text::ToolSyntax tool_syntax = text::kTaggedCalls;
  bool several_calls = true;
  std::optional<text::ReplyShape> shape;  // What is to be enforced.
  std::optional<text::Matcher> grammar;   // The same, once it is compiled.
};

// These touch no socket, and any thread may call them. They throw Refusal, and nothing else, for a bad
// request.
Request parse_request(Endpoint endpoint, std::string_view body, const text::TextModel& text,
                      const Options& options, int context_tokens);
void compile_grammar(Request& request, const text::TextModel& text);  // May take seconds.

}  // namespace millrace::api
