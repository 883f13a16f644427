#include "settings.h"

#include <cstdlib>

namespace pretend {
namespace {

std::string variable(const std::string& name, const char* fallback) {
  const char* value = std::getenv(("PRETEND_GPU_" + name).c_str());
  return value != nullptr ? value : fallback;
}

}  // namespace

const Settings& settings() {
  static const Settings read{.follows_cuda = variable("RULES", "cuda") == "cuda",
                             .count = std::stoi(variable("COUNT", "1")),
                             .bytes = static_cast<std::size_t>(std::stod(variable("BYTES", "85e9"))),
                             .hollow = variable("HOLLOW", "0") == "1",
                             .repeats = std::stod(variable("REPEATS", "0")),
                             .stall = std::stoi(variable("STALL", "0")),
                             .log = variable("LOG", "")};
  return read;
}

}  // namespace pretend
