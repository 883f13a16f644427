#pragma once

#include <functional>
#include <string>

#include "wire/frame.h"

namespace millrace::wire {

// Why a connection ended.
struct Failure {
  std::string message;
  bool wrong_token = false;
  bool is_silence = false;  // The peer stopped answering, as a machine that sleeps does, and did not hang up.
};

// An ordered stream of messages in each direction: a Channel in a server, and a queue in a seeded test.
// Destroying it closes the connection, and no handler runs afterwards; a handler may destroy it.
class Connection {
 public:
  struct Handlers {
    std::function<void()> on_open;             // Optional, and called only at the end that connects.
    std::function<void(Message&)> on_message;  // An Error thrown here fails the connection.
    std::function<void(const Failure&)> on_failure;
  };

  virtual ~Connection() = default;

  virtual void set_handlers(Handlers handlers) = 0;
  // Frames sent before the connection opens wait for it.
  virtual void send(Frame frame) = 0;
  // Sends one last frame, which is delivered even if the connection is destroyed now.
  virtual void send_last(Frame frame) = 0;
};

}  // namespace millrace::wire
