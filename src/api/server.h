#pragma once

#include <memory>
#include <string>

#include "api/options.h"
#include "coordinator/service.h"
#include "text/text_model.h"

namespace boost::asio {
class io_context;
}  // namespace boost::asio

namespace millrace::api {

// The HTTP face of a Service. Use it on the one thread that runs `io`; it parses and tokenizes on threads of
// its own. `io`, `service` and `text` must outlive it.
class Server {
 public:
  // Binds at once, and answers while `io` runs. Throws InputError for a port in use, a bad certificate, or a
  // host beyond loopback with neither a key nor allow_unauthenticated.
  Server(boost::asio::io_context& io, coordinator::Service& service, const text::TextModel& text,
         Options options);
  ~Server();  // Stops.

  [[nodiscard]] int port() const;
  [[nodiscard]] std::string url() const;  // http://127.0.0.1:8080

  // Cancels every generation, tells open streams so, and closes every socket; `io` then runs out of work.
  void stop();

 private:
  class Listener;
  std::unique_ptr<Listener> listener_;
};

}  // namespace millrace::api
