#pragma once

#include <sys/types.h>

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "api/options.h"

namespace boost::asio {
class io_context;
}  // namespace boost::asio

// TCP and TLS on the io_context's thread. No callback runs inside the call that was given it.
namespace millrace::api {

class Socket {
 public:
  // `bytes` is 0 if the peer has gone or the socket was closed. The callback must keep the socket alive.
  using Done = std::function<void(std::size_t bytes)>;

  virtual ~Socket() = default;

  // One read and one write may be pending at a time. The first read does the TLS handshake.
  virtual void read(std::span<char> into, Done done) = 0;
  virtual void write_some(std::string_view bytes, Done done) = 0;
  // Writes what the kernel takes at once, which may be nothing. No write may be pending.
  virtual std::size_t try_write(std::string_view bytes) = 0;
  // Returns the user whose process is at the other end, if that process is on the same host.
  [[nodiscard]] virtual std::optional<uid_t> local_user() const = 0;
  virtual void stop_writing() = 0;
  virtual void close() = 0;
};

// A kind of offloaded work. Each lane has threads of its own, so that slow work never holds up quick work.
enum class Lane { kQuick, kSlow, kBatch };

class Transport {
 public:
  struct Events {
    std::function<void(std::unique_ptr<Socket>)> accepted;
    std::function<void()> tick;
  };

  // Binds the listening socket. Throws InputError in the same cases as Server does.
  static std::shared_ptr<Transport> listen(boost::asio::io_context& io, const Options& options, double tick_s,
                                           Events events);
  virtual ~Transport() = default;

  [[nodiscard]] virtual int port() const = 0;
  // Runs `work` on another thread. Any thread may call this and defer().
  virtual void offload(Lane lane, std::function<void()> work) = 0;
  // Runs `action` on the io_context's thread after the current handler, unless stop() comes first.
  virtual void defer(std::function<void()> action) = 0;
  // Stops the transport, so that no event follows. Waits for offloaded work that has already begun.
  virtual void stop() = 0;
};

}  // namespace millrace::api
