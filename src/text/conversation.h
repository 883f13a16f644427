#pragma once

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "chat/parser.h"

namespace millrace::text {

using chat::Message;
using chat::ToolCall;

// A function that the client offers to the model, with the JSON schema of its arguments.
struct Tool {
  std::string name;
  std::string description;
  std::shared_ptr<const Json> parameters;
  bool strict = false;
  bool callable = true;  // If this is false, the model is told of the tool but may not call it.
  // A deferred tool is left out of the prompt's list of tools, and the model learns of it from a message.
  bool is_deferred = false;
  bool is_announced = false;
};

// A chat request, whichever protocol it came in. Roles are system, user, assistant and tool.
struct Conversation {
  std::vector<Message> messages;
  bool continues = false;  // The reply goes on from the last message, which is the assistant's.

  std::vector<Tool> tools;
  bool must_call = false;
  bool several_calls = true;
  std::shared_ptr<const Json> answer;  // The schema that the answer must fit, if JSON is asked for.

  std::optional<bool> thinks;
  std::string effort;                     // One of kEfforts, or empty.
  std::shared_ptr<const Json> variables;  // A JSON object of extra variables for the template.
};

inline constexpr std::array<std::string_view, 7> kEfforts = {"none", "minimal", "low", "medium",
                                                             "high", "xhigh",   "max"};

}  // namespace millrace::text
