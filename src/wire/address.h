#pragma once

#include <string>
#include <string_view>

namespace millrace::wire {

struct Address {
  std::string host;
  int port = 0;

  // Parses HOST:PORT, with an IPv6 address in brackets. Throws an InputError whose message starts with
  // `place`.
  static Address parse(std::string_view text, std::string_view place);

  [[nodiscard]] std::string text() const;
  // Replaces a wildcard host with the coordinator's host. A worker on the coordinator's machine advertises a
  // wildcard, so that each peer reaches it by the same host as it reaches the coordinator.
  [[nodiscard]] Address seen_with(const Address& coordinator) const {
    return is_wildcard() ? Address{coordinator.host, port} : *this;
  }
  [[nodiscard]] bool is_wildcard() const { return host == "0.0.0.0" || host == "::"; }
  [[nodiscard]] bool is_loopback() const {
    return host.starts_with("127.") || host == "::1" || host == "localhost";
  }
};

}  // namespace millrace::wire
