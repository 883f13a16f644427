#include "base/log.h"

// spdlog is used header-only and with std::format, so that neither libspdlog nor libfmt is needed at run
// time.
#define SPDLOG_USE_STD_FORMAT
#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_color_sinks.h>

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/system.h"
#include "base/text.h"

namespace millrace::log {
namespace {

bool as_json() {
  static const bool json = lower(environment("MILLRACE_LOG_FORMAT").value_or("")) == "json";
  return json;
}

spdlog::logger& logger() {
  // Never destroyed: threads may still log while the program exits.
  static spdlog::logger* const instance = [] {
    const auto mode = environment("NO_COLOR") ? spdlog::color_mode::never : spdlog::color_mode::automatic;
    auto* made = new spdlog::logger("millrace", std::make_shared<spdlog::sinks::stderr_color_sink_mt>(mode));
    made->set_pattern(as_json() ? R"({"time":"%Y-%m-%dT%T.%e%z","level":"%l","message":%v})"
                                : "%T.%e %^%l%$ %v");
    const auto level = spdlog::level::from_str(lower(environment("MILLRACE_LOG").value_or("info")));
    made->set_level(level == spdlog::level::off ? spdlog::level::info : level);
    return made;
  }();
  return *instance;
}

spdlog::level::level_enum convert(Level level) {
  return static_cast<spdlog::level::level_enum>(spdlog::level::debug + static_cast<int>(level));
}

}  // namespace

bool enabled(Level level) { return logger().should_log(convert(level)); }

void write(Level level, std::string_view message) {
  logger().log(convert(level), as_json() ? dump_json(Json(message)) : printable(message));
}

}  // namespace millrace::log
