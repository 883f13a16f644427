#pragma once

#include <functional>
#include <memory>
#include <string>

#include "wire/address.h"
#include "wire/frame.h"
#include "wire/loop.h"
#include "wire/pipe.h"
#include "wire/secret.h"

namespace millrace::wire {

struct Failure {
  std::string message;
  bool wrong_token = false;
};

// One TLS 1.3 connection, authenticated by the pre-shared key before any byte reaches the frame reader.
// Both ends send heartbeats from their loops, so a frozen or cut-off peer fails within 2.4 s while a peer
// that is merely computing never does. Use it on its loop's thread only.
//
// Destroying it closes the connection, and no handler runs afterwards; a handler may destroy it.
class Channel {
 public:
  struct Handlers {
    std::function<void()> on_open;             // Optional; only when connecting.
    std::function<void(Message&)> on_message;  // An Error thrown here fails the channel.
    std::function<void(const Failure&)> on_failure;
  };

  Channel(Loop& loop, const Key& key, const Address& address, Handlers handlers, std::string purpose = {});
  class Connection;
  explicit Channel(std::shared_ptr<Connection> accepted);
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  ~Channel();

  void set_handlers(Handlers handlers);
  // For links whose ends may block on a disk: how long a silence is tolerated.
  void set_patience(double seconds);

  // Frames sent before the connection opens wait for it.
  void send(Frame frame);
  // Sends one last frame, which is delivered even if the channel is destroyed now.
  void send_last(Frame frame);

  // What the connecting end announced in its handshake. One that has a purpose becomes a pipe: both ends must
  // detach it as it opens, which closes the channel.
  [[nodiscard]] const std::string& purpose() const;
  std::unique_ptr<Pipe> detach();

  [[nodiscard]] Address local_address() const;

 private:
  std::shared_ptr<Connection> connection_;
};

// Accepts connections and hands over only those that proved they hold the key. The receiver must set the
// channel's handlers before it returns.
class Listener {
 public:
  using OnChannel = std::function<void(std::unique_ptr<Channel>)>;

  // Throws Error if it cannot listen. Port 0 picks a free port.
  Listener(Loop& loop, const Key& key, const Address& address, OnChannel on_channel);
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  ~Listener();

  [[nodiscard]] Address address() const;

 private:
  class State;
  std::shared_ptr<State> state_;
};

}  // namespace millrace::wire
