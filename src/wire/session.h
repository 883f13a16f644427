#pragma once

#include <deque>
#include <memory>

#include "wire/connection.h"

namespace millrace::wire {

// A stream of messages that outlives its connections. Each end keeps what it has sent until the other
// acknowledges it, and sends that again over the next connection, so every message arrives once and in order.
// A machine that was asleep is then no different from one that was slow.
class Session {
 public:
  // Continues the session over this connection, whose handlers must pass each message to accept().
  void attach(std::unique_ptr<Connection> connection);
  void detach() { connection_.reset(); }
  // Sends a last frame and detaches.
  void close_with(Frame frame);
  [[nodiscard]] bool is_attached() const { return connection_ != nullptr; }

  // While there is no connection, the frame waits for the next one.
  void send(Frame frame);
  // Returns whether the caller should handle the message: false for Ack, Resume and messages that have
  // arrived before. Throws Error if the peer's message numbers make no sense.
  bool accept(const Message& message);
  // Tells the peer how many messages have arrived, so that it need not keep them. Call this regularly.
  void acknowledge();

 private:
  std::unique_ptr<Connection> connection_;
  std::deque<Frame> unacknowledged_;
  std::uint64_t first_unacknowledged_ = 0;  // The number of the oldest frame that is kept.
  std::uint64_t received_ = 0;
  std::uint64_t acknowledged_ = 0;  // How many of the received messages the peer has been told of.
  std::uint64_t repeats_ = 0;       // How many of the coming messages have arrived before.
};

}  // namespace millrace::wire
