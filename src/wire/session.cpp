#include "wire/session.h"

#include "base/error.h"

namespace millrace::wire {
namespace {

// After this many messages an Ack is sent at once, because the peer keeps each frame until then and frames
// may be large.
constexpr std::uint64_t kMostUnacknowledged = 32;

}  // namespace

void Session::attach(std::unique_ptr<Connection> connection) {
  connection_ = std::move(connection);
  connection_->send(encode(ResumeT{.first = first_unacknowledged_}));
  for (const Frame& frame : unacknowledged_) connection_->send(frame);
}

void Session::close_with(Frame frame) {
  if (connection_) connection_->send_last(std::move(frame));
  detach();
}

void Session::send(Frame frame) {
  if (connection_) connection_->send(frame);
  unacknowledged_.push_back(std::move(frame));
}

bool Session::accept(const Message& message) {
  if (const AckT* ack = message.AsAck()) {
    if (ack->received > first_unacknowledged_ + unacknowledged_.size())
      throw Error("it acknowledged messages that were never sent");
    for (; first_unacknowledged_ < ack->received; ++first_unacknowledged_) unacknowledged_.pop_front();
    return false;
  }
  if (const ResumeT* resume = message.AsResume()) {
    if (resume->first > received_) throw Error("some of its messages were lost");
    repeats_ = received_ - resume->first;
    acknowledged_ = resume->first;
    return false;
  }
  if (repeats_ > 0) {
    --repeats_;
    return false;
  }
  if (++received_ >= acknowledged_ + kMostUnacknowledged) acknowledge();
  return true;
}

void Session::acknowledge() {
  if (!connection_ || acknowledged_ == received_) return;
  acknowledged_ = received_;
  connection_->send(encode(AckT{.received = received_}));
}

}  // namespace millrace::wire
