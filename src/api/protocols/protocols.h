#pragma once

#include "api/http.h"
#include "api/request.h"

// Each of these functions reads the body of one route. The Request's make_writer says how it is answered.
namespace millrace::api {

Request read_completion(const Field& body, const Setting& setting);
Request read_chat_completion(const Field& body, const Setting& setting);
Request read_response(const Field& body, const Setting& setting);
Request read_message(const Field& body, const Setting& setting);
Request count_message_tokens(const Field& body, const Setting& setting);
Request tokenize(const Field& body, const Setting& setting);
Request detokenize(const Field& body, const Setting& setting);

// Each of these functions writes a refusal in one protocol, as a body or as the last event of a stream.
std::string completion_error(const Refusal& refusal, bool in_stream);
std::string response_error(const Refusal& refusal, bool in_stream);
std::string message_error(const Refusal& refusal, bool in_stream);

// Parts that the files of this folder share.
text::Conversation read_chat(const Field& body, const Setting& setting);
std::unique_ptr<ReplyWriter> completion_writer(const Request& request, const text::Tokenizer& tokenizer,
                                               bool chat, bool include_usage);
// Appends a server-sent event whose name is the "type" member of `event`.
void append_event(std::string& out, const Json& event);
// Makes a request that needs no model, because its answer is already known.
Request answered(const Json& answer);
// Returns `setting` with `limits.counted_tokens` in place of the context's length, for a request whose tokens
// are only counted.
Setting without_context(const Setting& setting);

}  // namespace millrace::api
