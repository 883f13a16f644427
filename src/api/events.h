#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "sample/params.h"
#include "text/reply_reader.h"

// What happens in a reply, in no protocol's terms.
namespace millrace::api {

// Why and where one choice of a reply ended.
struct Finish {
  enum class Reason { kStop, kStopString, kLength, kEndOfContext, kCalls };

  [[nodiscard]] bool is_cut_off() const {
    return reason == Reason::kLength || reason == Reason::kEndOfContext;
  }
  Reason reason = Reason::kStop;
  std::string stop;                // The stop string, if `reason` is kStopString.
  std::vector<std::string> route;  // The workers that served the choice.
};

// What has been added to one choice.
struct Update {
  int choice = 0;
  text::Delta delta;
  // The new tokens with their logprobs, if the request asks for those. A prompt's first token has NaN.
  std::vector<sample::Choice> tokens;
  std::optional<Finish> finish;
};

struct Usage {
  std::int64_t prompt = 0;
  std::int64_t cached = 0;  // How many of the prompt's tokens came from the cache.
  std::int64_t generated = 0;
  std::int64_t reasoning = 0;  // How many of the generated tokens were reasoning.
};

// Writes one reply in a protocol, by appending to `out`. A stream has an update for each token. Otherwise
// each choice has one, in order, and what all the calls append is the body.
class ReplyWriter {
 public:
  virtual ~ReplyWriter() = default;
  // Called before the other functions, when only the prompt's part of `usage` is known.
  virtual void begin(const Usage& /*usage*/, std::string& /*out*/) {}
  // Writes an event that adds nothing to the reply. Some clients give up on a stream that has long had no
  // event, even if it has had comments.
  virtual void keep_alive(std::string& out) = 0;
  virtual void write(const Update& update, std::string& out) = 0;
  virtual void end(const Usage& usage, std::string& out) = 0;
};

// Returns `prefix` followed by random letters and digits that no other id will have.
std::string random_id(std::string_view prefix);

}  // namespace millrace::api
