#pragma once

#include "api/http.h"
#include "api/request.h"

// Each route that takes a body: how it is read, and through Request::make_writer how it is answered.
namespace millrace::api {

Request read_completion(const Field& body, const Setting& setting);
Request read_chat_completion(const Field& body, const Setting& setting);
Request read_response(const Field& body, const Setting& setting);
Request read_message(const Field& body, const Setting& setting);
Request count_message_tokens(const Field& body, const Setting& setting);
Request tokenize(const Field& body, const Setting& setting);
Request detokenize(const Field& body, const Setting& setting);

// As a body, or as the last event of a stream.
std::string completion_error(const Refusal& refusal, bool in_stream);
std::string response_error(const Refusal& refusal, bool in_stream);
std::string message_error(const Refusal& refusal, bool in_stream);

// Parts that the files of this folder share.
text::Conversation read_chat(const Field& body, const Setting& setting);
std::unique_ptr<ReplyWriter> completion_writer(const Request& request, const text::Tokenizer& tokenizer,
                                               bool chat, bool include_usage);
// With its "type" as the event's name.
void append_event(std::string& out, const Json& event);
Request answered(const Json& answer);  // For a request that needs no model.
// For a request that is only counted, however long it is.
Setting without_context(const Setting& setting);

}  // namespace millrace::api
