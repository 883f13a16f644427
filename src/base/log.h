#pragma once

#include <format>
#include <string_view>
#include <utility>

// Logs go to standard error, from any thread. $MILLRACE_LOG (debug, info, warning, error) sets the level and
// $MILLRACE_LOG_FORMAT=json writes one object a line. Never log a secret or a prompt.
namespace millrace::log {

enum class Level { kDebug, kInfo, kWarning, kError };

bool enabled(Level level);
void write(Level level, std::string_view message);

template <typename... Args>
void debug(std::format_string<Args...> message, Args&&... args) {
  if (enabled(Level::kDebug)) write(Level::kDebug, std::format(message, std::forward<Args>(args)...));
}

template <typename... Args>
void info(std::format_string<Args...> message, Args&&... args) {
  write(Level::kInfo, std::format(message, std::forward<Args>(args)...));
}

template <typename... Args>
void warning(std::format_string<Args...> message, Args&&... args) {
  write(Level::kWarning, std::format(message, std::forward<Args>(args)...));
}

template <typename... Args>
void error(std::format_string<Args...> message, Args&&... args) {
  write(Level::kError, std::format(message, std::forward<Args>(args)...));
}

}  // namespace millrace::log
