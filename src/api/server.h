#pragma once

#include <memory>
#include <string>

#include "api/models.h"
#include "api/options.h"

namespace boost::asio {
class io_context;
}  // namespace boost::asio

namespace millrace::api {

// The HTTP face of some Models. Use it on the one thread that runs `io`; it parses and tokenizes on threads
// of its own. `io` and `models` must outlive it.
class Server {
 public:
  // Binds at once, and answers while `io` runs. Throws InputError for a port in use, a bad certificate, or a
  // host beyond loopback with neither a key nor allow_unauthenticated.
  Server(boost::asio::io_context& io, Models& models, Options options);
  ~Server();  // Stops.

  [[nodiscard]] int port() const;
  [[nodiscard]] std::string url() const;  // http://127.0.0.1:8080

  [[nodiscard]] Json describe_cluster() const;
  // Takes the keys and admins of these options. The server also reads a file of keys again by itself, within
  // a second of a change to it.
  void read_keys_again(Options options);

  // Takes no more work, and calls `done` once the replies that are open have ended, or cannot go on.
  void drain(std::function<void()> done);
  // Cancels every generation, tells open streams so, and closes every socket; `io` then runs out of work.
  void stop();

 private:
  class Listener;
  std::unique_ptr<Listener> listener_;
};

}  // namespace millrace::api
