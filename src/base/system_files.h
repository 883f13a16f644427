#pragma once

#include <algorithm>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// What Linux says under /proc and /sys. On other systems there are no such files, and so no limits.
namespace millrace {

// Returns the file's text, or an empty string if it cannot be read.
std::string read_system_file(const std::filesystem::path& path);
// The number after `key` in the line that starts with it, as in /proc/meminfo; zero if there is none.
double system_field(std::string_view text, std::string_view key);

struct MemoryUse {
  double total_bytes = 0;
  double used_bytes = 0;  // Without cached files, which the kernel drops when it needs the room.

  [[nodiscard]] double free_bytes() const { return std::max(0.0, total_bytes - used_bytes); }
};

// The control groups, of version 1 or 2, that hold this process. Docker, Kubernetes, Slurm and systemd may
// set a limit on its own group or on any above it.
class ControlGroups {
 public:
  explicit ControlGroups(std::filesystem::path root = "/");  // The folder that holds proc and sys.

  // The memory use of the machine or of a control group, whichever has the least room now. All zero if there
  // is no /proc.
  [[nodiscard]] MemoryUse memory() const;
  // How many processors' time the strictest quota allows.
  [[nodiscard]] std::optional<double> cpu_quota() const;

 private:
  struct Group {
    std::filesystem::path folder;
    bool is_version_1;
  };

  [[nodiscard]] std::vector<Group> groups_of(std::string_view controller) const;

  std::filesystem::path root_;
  std::vector<Group> with_memory_limit_;
};

}  // namespace millrace
