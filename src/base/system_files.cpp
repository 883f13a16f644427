#include "base/system_files.h"

#include <algorithm>
#include <fstream>
#include <sstream>

#include "base/text.h"

namespace millrace {
namespace {

namespace fs = std::filesystem;

// Where there is no limit, the file holds "max" or -1, so the result is not above zero.
double first_number(const fs::path& path) { return system_field(read_system_file(path), ""); }

double memory_limit(const fs::path& group, bool is_version_1) {
  return first_number(group / (is_version_1 ? "memory.limit_in_bytes" : "memory.max"));
}

MemoryUse machine_memory(const fs::path& root) {
  const std::string text = read_system_file(root / "proc/meminfo");
  const double total_bytes = 1024 * system_field(text, "MemTotal:");
  return {total_bytes, total_bytes - 1024 * system_field(text, "MemAvailable:")};
}

}  // namespace

std::string read_system_file(const fs::path& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return std::move(text).str();
}

double system_field(std::string_view text, std::string_view key) {
  for (const std::string_view line : split(text, '\n')) {
    if (line.starts_with(key)) return std::strtod(std::string(line.substr(key.size())).c_str(), nullptr);
  }
  return 0;
}

ControlGroups::ControlGroups(fs::path root)
    : root_(std::move(root)), with_memory_limit_(groups_of("memory")) {
  const double machine_bytes = machine_memory(root_).total_bytes;
  std::erase_if(with_memory_limit_, [&](const Group& group) {
    const double limit = memory_limit(group.folder, group.is_version_1);
    return limit <= 0 || limit >= machine_bytes;
  });
}

// A line reads "4:cpu,cpuacct:/slurm/job_7" in version 1, and "0::/slurm/job_7" in version 2.
std::vector<ControlGroups::Group> ControlGroups::groups_of(std::string_view controller) const {
  std::vector<Group> groups;
  const std::string memberships = read_system_file(root_ / "proc/self/cgroup");
  for (const std::string_view line : split(memberships, '\n')) {
    const std::vector<std::string_view> fields = split(line, ':');
    if (fields.size() < 3) continue;
    const bool is_version_1 = !fields[1].empty();
    if (is_version_1 && std::ranges::count(split(fields[1], ','), controller) == 0) continue;
    fs::path folder = root_ / "sys/fs/cgroup" / (is_version_1 ? controller : "");
    groups.push_back({folder, is_version_1});
    const fs::path own(std::string_view(fields[2].begin(), line.end()));  // The path itself may hold colons.
    for (const fs::path& name : own.relative_path()) groups.push_back({folder /= name, is_version_1});
  }
  return groups;
}

MemoryUse ControlGroups::memory() const {
  MemoryUse tightest = machine_memory(root_);
  for (const auto& [folder, is_version_1] : with_memory_limit_) {
    const std::string counts = read_system_file(folder / "memory.stat");
    const std::string prefix = is_version_1 ? "total_" : "";
    const MemoryUse use{memory_limit(folder, is_version_1),
                        first_number(folder / (is_version_1 ? "memory.usage_in_bytes" : "memory.current")) -
                            system_field(counts, prefix + "active_file ") -
                            system_field(counts, prefix + "inactive_file ")};
    if (use.total_bytes > 0 && use.free_bytes() < tightest.free_bytes()) tightest = use;
  }
  return tightest;
}

std::optional<double> ControlGroups::cpu_quota() const {
  std::optional<double> strictest;
  for (const auto& [folder, is_version_1] : groups_of("cpu")) {
    std::istringstream numbers(is_version_1 ? read_system_file(folder / "cpu.cfs_quota_us") + ' ' +
                                                  read_system_file(folder / "cpu.cfs_period_us")
                                            : read_system_file(folder / "cpu.max"));
    double quota = 0;
    double period = 0;
    if (numbers >> quota >> period && quota > 0 && period > 0)
      strictest = std::min(quota / period, strictest.value_or(quota / period));
  }
  return strictest;
}

}  // namespace millrace
