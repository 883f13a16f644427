#pragma once

#include <string>

#include "api/fields.h"
#include "api/request.h"
#include "text/chat_template.h"

// The parts of a request that describe a conversation and the form of its answer. Both throw Refusal.
namespace millrace::api {

text::ReplyShape read_response_format(const Field& format, const Limits& limits);

// Gives the prompt for `messages` and `tools`. Notes in `request` which calls to look for in the reply, and
// in `shape` which to enforce.
std::string read_conversation(const Field& body, const text::ChatTemplate& chat, const Limits& limits,
                              Request& request, text::ReplyShape& shape);

}  // namespace millrace::api
