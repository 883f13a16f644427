#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "base/error.h"
#include "base/json.h"

namespace millrace::bench {

struct ServerAddress {
  std::string url = "http://127.0.0.1:8080";  // With or without /v1.
  std::string api_key;                        // If empty, $MILLRACE_API_KEY.
  std::string ca_file;                        // Trusted in place of the system's authorities.
  double timeout_s = 600;                     // For a server that sends nothing.

  [[nodiscard]] std::string root() const;  // With a scheme, and without /v1.
};

class Unreachable : public Error {
 public:
  using Error::Error;
};

// A client of any OpenAI server, on libcurl, that keeps many streams open on one thread.
class Client {
 public:
  struct Stream {
    // The data of each server-sent event but [DONE].
    std::function<void(std::string_view data)> on_event;
    // `error` is empty if the stream came to its [DONE]. It may start other streams.
    std::function<void(const std::string& error)> on_end;
  };

  explicit Client(const ServerAddress& address);
  ~Client();

  // These wait for the answer, and throw Error; Unreachable if there was none.
  std::string get(std::string_view path);
  std::string post(std::string_view path, std::string json);
  // As the field "file" of a form, beside its "purpose".
  std::string upload(std::string_view path, const std::string& filename, const std::string& purpose,
                     std::string_view bytes);
  std::string first_model();

  void start(std::string_view path, std::string body, Stream stream);
  // Waits for at most `seconds`, and runs the callbacks of whatever has happened.
  void poll(double seconds);
  [[nodiscard]] int open_streams() const;

 private:
  class Transfers;
  std::unique_ptr<Transfers> transfers_;
};

// What an OpenAI error object says.
std::string error_message(const Json& body);

}  // namespace millrace::bench
