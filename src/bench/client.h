#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "base/error.h"
#include "base/json.h"

namespace millrace::bench {

struct ServerAddress {
  std::string url = "http://127.0.0.1:8080";  // The URL may end with /v1 or not.
  std::string api_key;                        // If this is empty, $MILLRACE_API_KEY is used.
  std::string ca_file;     // A file of certificate authorities to trust in place of the system's.
  double timeout_s = 600;  // How long to wait for a server that sends nothing.

  [[nodiscard]] std::string root() const;  // Returns the URL with a scheme and without /v1.
};

class Unreachable : public Error {
 public:
  using Error::Error;
};

// A client of any OpenAI server, on libcurl, that keeps many streams open on one thread.
class Client {
 public:
  struct Stream {
    // Receives the data of each server-sent event except [DONE].
    std::function<void(std::string_view data)> on_event;
    // Called when the stream ends; `error` is empty if it reached its [DONE]. The callback may start other
    // streams.
    std::function<void(const std::string& error)> on_end;
  };

  explicit Client(const ServerAddress& address);
  ~Client();

  // get(), post(), remove() and upload() wait for the answer. They throw Error, or Unreachable if no answer
  // came.
  std::string get(std::string_view path);
  std::string post(std::string_view path, std::string json);
  std::string remove(std::string_view path);
  // Posts `bytes` as the field "file" of a form, beside the field "purpose".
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

// Returns the message of an OpenAI error object.
std::string error_message(const Json& body);

}  // namespace millrace::bench
