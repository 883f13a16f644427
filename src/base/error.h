#pragma once

#include <format>
#include <stdexcept>
#include <utility>

namespace millrace {

// Something failed that was not the user's doing. Programs print it and exit with status 1.
class Error : public std::runtime_error {
 public:
  template <typename... Args>
  explicit Error(std::format_string<Args...> message, Args&&... args)
      : std::runtime_error(std::format(message, std::forward<Args>(args)...)) {}
};

// Bad usage or input; the message names the file, the place and the cause. Exit status 2.
class InputError : public Error {
 public:
  using Error::Error;
};

[[noreturn]] void invariant_broken(const char* condition, const char* file, int line);

}  // namespace millrace

// Aborts, in release builds too. Never use it on anything that a client, a peer or a file controls.
#define MILLRACE_CHECK(condition) \
  ((condition) ? void() : ::millrace::invariant_broken(#condition, __FILE__, __LINE__))
