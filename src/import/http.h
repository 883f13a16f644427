#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace millrace::import {

struct HttpRequest {
  std::string url;
  std::optional<std::string> token;  // Not passed on when a redirect leads to another host.
  std::string range;                 // "100-" or "0-99"; empty for everything.
  // Takes the body of a successful response piece by piece, and returns false to stop. It may throw.
  // Without it, the request is a HEAD.
  std::function<bool(long status, std::string_view bytes)> receive;
};

struct HttpResponse {
  long status = 0;
  // The headers of every response that redirects led to, by lower-case name.
  std::map<std::string, std::string> headers;
  std::string failure;          // Empty unless the connection failed or broke off.
  bool is_misdirected = false;  // Whether the failure concerns the host's name or its certificate.
  std::string url;              // Where redirects led.

  void add_header(std::string_view line);
  [[nodiscard]] double asked_wait_s() const;  // Seconds that the server asks to wait before the next try.
  [[nodiscard]] bool may_pass() const;        // Whether the same request could do better later.
  [[nodiscard]] std::string trouble() const;
};

// Waits between the tries of one request: as long as the server asks, or else longer each time.
class Backoff {
 public:
  // Waits before the next try. Returns false, without waiting, if the request was refused or has failed for
  // too long.
  bool waits_after(const HttpResponse& response, std::string_view label);

 private:
  double waited_s_ = 0;  // Seconds waited so far, not counting the waits that the server asked for.
  double asked_s_ = 0;
};

// Follows redirects. Each thread keeps its connections open. Honours the usual proxy variables, and
// CURL_CA_BUNDLE, SSL_CERT_FILE or REQUESTS_CA_BUNDLE.
HttpResponse perform(const HttpRequest& request);

}  // namespace millrace::import
