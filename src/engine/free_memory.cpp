#include "engine/free_memory.h"

#include <algorithm>
#include <fstream>
#include <optional>
#include <sstream>

#include "base/files.h"

namespace millrace::engine {
namespace {

// The number after `key` at the start of a line, or the file's first word if `key` is empty.
std::optional<std::uint64_t> read_number(const fs::path& path, std::string_view key = {}) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    std::uint64_t number = 0;
    if (line.starts_with(key) && std::istringstream(line.substr(key.size())) >> number) return number;
  }
  return std::nullopt;
}

fs::path own_control_group() {
  std::ifstream file("/proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with("0::/")) return line.substr(4);
  }
  return {};
}

}  // namespace

void limit_to_available(std::uint64_t& free_bytes, std::uint64_t& total_bytes) {
  if (const auto kib = read_number("/proc/meminfo", "MemAvailable:"))
    free_bytes = std::min(free_bytes, *kib * 1024);
  const auto apply = [&](const fs::path& folder, const char* limit_file, const char* used_key) {
    const auto limit = read_number(folder / limit_file);
    if (!limit) return;
    const std::uint64_t used = read_number(folder / "memory.stat", used_key).value_or(0);
    total_bytes = std::min(total_bytes, *limit);
    free_bytes = std::min(free_bytes, *limit - std::min(*limit, used));
  };
  fs::path folder = "/sys/fs/cgroup";
  apply(folder / "memory", "memory.limit_in_bytes", "total_rss ");
  apply(folder, "memory.max", "anon ");
  for (const fs::path& name : own_control_group()) apply(folder /= name, "memory.max", "anon ");
}

}  // namespace millrace::engine
