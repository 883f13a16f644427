#include "wire/address.h"

#include <charconv>

#include "base/error.h"
#include "base/text.h"

namespace millrace::wire {

Address Address::parse(std::string_view text, std::string_view place) {
  text = trim(text);
  const std::size_t colon = text.rfind(':');
  std::string_view host = text.substr(0, colon);
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) host = host.substr(1, host.size() - 2);
  int port = -1;
  const char* const last = text.data() + text.size();
  if (colon == std::string_view::npos || host.empty() || host.size() > 253 ||
      host.find_first_of(bracketed ? "/ " : "/ :") != std::string_view::npos ||
      std::from_chars(text.data() + colon + 1, last, port).ptr != last || port < 0 || port > 65535) {
    throw InputError("{}: \"{}\" is not HOST:PORT, such as desk.local:7070 or [::1]:7070", place, text);
  }
  return {std::string(host), port};
}

std::string Address::text() const {
  return host.find(':') == std::string::npos ? std::format("{}:{}", host, port)
                                             : std::format("[{}]:{}", host, port);
}

}  // namespace millrace::wire
