#pragma once

#include <sys/types.h>

#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "base/json.h"

namespace millrace::api {

inline constexpr std::string_view kJson = "application/json";
// The code of a refusal that a request escapes once the cluster has its usual context again.
inline constexpr const char* kContextReduced = "context_reduced";

// A request that is answered with an error.
class Refusal : public std::runtime_error {
 public:
  Refusal(int status, std::string code, const std::string& message, std::string param = {})
      : std::runtime_error(message), status(status), code(std::move(code)), param(std::move(param)) {}

  [[nodiscard]] Json json() const;  // In OpenAI's terms.

  int status;
  std::string code;
  std::string param;
};

// A header that was not sent is empty.
struct HttpHead {
  std::string method;
  std::string path;  // Without the query.
  std::string query;
  std::string content_type;
  std::string host;
  std::string authorization;
  std::string api_key;
  std::string origin;
  std::string requested_headers;  // By a browser, before a request from another origin.
  std::string fetch_site;
  std::string fetch_mode;
  std::optional<uid_t> local_user;  // Whose process sent it, if that is on this machine.

  // Of the query; empty if it has none of that name.
  [[nodiscard]] std::string parameter(std::string_view name) const;
};

// The way back to one client, for one request. Call respond(), download(), or stream() any number of times
// and then end_stream(). Calls after the client has gone do nothing, and none calls `on_gone`.
class Exchange {
 public:
  virtual ~Exchange() = default;

  // `headers` are whole lines, each ending in CRLF.
  virtual void respond(int status, std::string_view content_type, std::string_view body,
                       std::string_view headers = {}) = 0;
  // An error event, if the stream has begun.
  virtual void refuse(const Refusal& refusal) = 0;

  // Says that server-sent events will follow. The status is sent with the first, so it can still be an error.
  // `on_silence` is called whenever the client has long been sent nothing.
  virtual void expect_stream(std::function<void()> on_silence) = 0;
  virtual void stream(std::string_view events) = 0;
  virtual void end_stream(std::string_view events) = 0;

  // Sends a body of `bytes` that need not fit in memory. `read_on` is asked for a piece whenever the last has
  // been sent, and answers later; an empty piece breaks the connection off.
  using TakePiece = std::function<void(const std::string&)>;
  virtual void download(std::int64_t bytes, std::function<void(TakePiece)> read_on) = 0;

  // Runs once if the client leaves, or falls too far behind, before the reply is complete.
  virtual void on_gone(std::function<void()> callback) = 0;
};

class Handler {
 public:
  virtual ~Handler() = default;

  // Called before the body is read, and gives the most bytes that it may have. Throws Refusal.
  virtual std::size_t admit(const HttpHead& head) = 0;
  // `reservation` counts the body against Limits::buffered_body_bytes until it is dropped.
  virtual void handle(const HttpHead& head, std::string body, std::shared_ptr<void> reservation,
                      const std::shared_ptr<Exchange>& exchange) = 0;
  // As the body, or as a stream's last event, in the protocol of the request's route.
  [[nodiscard]] virtual std::string describe(const HttpHead& head, const Refusal& refusal,
                                             bool in_stream) const = 0;
  virtual void count_response(int status) = 0;
};

}  // namespace millrace::api
