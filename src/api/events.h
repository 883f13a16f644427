#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "sample/params.h"
#include "text/reply_reader.h"

// What happens in a reply, in no protocol's terms.
namespace millrace::api {

struct Finish {
  enum class Reason { kStop, kStopString, kLength, kEndOfContext, kCalls };

  [[nodiscard]] bool is_cut_off() const {
    return reason == Reason::kLength || reason == Reason::kEndOfContext;
  }
  Reason reason = Reason::kStop;
  std::string stop;                // For kStopString.
  std::vector<std::string> route;  // The workers that served it.
};

// What has been added to one choice.
struct Update {
  int choice = 0;
  text::Delta delta;
  std::vector<sample::Choice> tokens;  // If logprobs are asked for. A prompt's first token has NaN.
  std::optional<Finish> finish;
};

struct Usage {
  std::int64_t prompt = 0;
  std::int64_t cached = 0;  // Of the prompt.
  std::int64_t generated = 0;
  std::int64_t thought = 0;  // Of those generated.
};

// Writes one reply in a protocol, by appending to `out`. A stream has an update for each token. Otherwise
// each choice has one, in order, and what all the calls append is the body.
class ReplyWriter {
 public:
  virtual ~ReplyWriter() = default;
  // It comes first. Of the usage, only the prompt's part is known by then.
  virtual void begin(const Usage& /*usage*/, std::string& /*out*/) {}
  // An event that adds nothing. Some clients give up on a stream that has long had none, comments or not.
  virtual void keep_alive(std::string& out) = 0;
  virtual void write(const Update& update, std::string& out) = 0;
  virtual void end(const Usage& usage, std::string& out) = 0;
};

// `prefix`, and letters and digits that no other id will have.
std::string random_id(std::string_view prefix);

}  // namespace millrace::api
