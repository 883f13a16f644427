#pragma once

#include <functional>
#include <memory>
#include <string>

#include "wire/address.h"
#include "wire/connection.h"
#include "wire/loop.h"
#include "wire/pipe.h"
#include "wire/secret.h"

namespace millrace::wire {

// One TLS 1.3 connection, authenticated by the pre-shared key before any byte reaches the frame reader.
// Both ends send heartbeats from their loops, so a frozen or cut-off peer fails within 2.4 s while a peer
// that is merely computing never does. Use it on its loop's thread only.
class Channel final : public Connection {
 public:
  Channel(Loop& loop, const Key& key, const Address& address, Handlers handlers, std::string purpose = {});
  class Stream;
  explicit Channel(std::shared_ptr<Stream> accepted);
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  ~Channel() override;

  void set_handlers(Handlers handlers) override;
  void send(Frame frame) override;
  void send_last(Frame frame) override;
  // Sets how long a silence is tolerated, for links whose ends may block on a disk.
  void set_patience(double seconds);

  // The purpose that the connecting end announced in its handshake; empty for an ordinary channel. If a
  // channel has a purpose, both ends must call detach() as soon as it opens, which closes the channel and
  // hands its connection over as a Pipe.
  [[nodiscard]] const std::string& purpose() const;
  std::unique_ptr<Pipe> detach();

  [[nodiscard]] Address local_address() const;

 private:
  std::shared_ptr<Stream> connection_;
};

// Accepts connections, and hands over only those whose peer has proved that it holds the key. `on_channel`
// must set the channel's handlers before it returns.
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
