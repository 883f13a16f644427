#pragma once

#include <atomic>
#include <deque>
#include <optional>

#include "base/error.h"
#include "wire/channel.h"

namespace millrace::wire {

// The connection failed or was cancelled, as opposed to the peer refusing a request.
class LinkError : public Error {
 public:
  explicit LinkError(const Failure& failure) : Error("{}", failure.message) {}
};

inline constexpr double kClientPatienceS = 30;

// A blocking connection, for threads that ask and wait. Every call throws LinkError if the link fails, or
// soon after `*cancelled` becomes true.
class Client {
 public:
  Client(const Key& key, const Address& address, const std::atomic<bool>* cancelled = nullptr);

  void send(Frame frame) { channel_.send(std::move(frame)); }
  Channel& channel() { return channel_; }

  // Waits for the next message. Throws Error if it is a Refused, or is not of the type `Body`.
  template <typename Body>
  Body receive() {
    Message message = receive_message(BodyUnionTraits<Body>::enum_value);
    return std::move(*static_cast<Body*>(message.value));
  }

 private:
  Message receive_message(Body expected);
  void wait();

  const std::atomic<bool>* cancelled_;
  bool open_ = false;
  std::optional<Failure> failure_;
  std::deque<Message> inbox_;
  Loop loop_;
  Channel channel_;
};

struct LinkSpeed {
  double latency_s = 0;  // One way.
  double bytes_per_s = 0;
};

// Measures latency with pings, and bandwidth with bursts that grow until one takes long enough to time. This
// sends up to 6.6 MB, or 1.4 MB if `is_brief`.
LinkSpeed measure_link(Client& client, bool is_brief = false);

}  // namespace millrace::wire
