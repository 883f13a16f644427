#include "harvest/manager/processes.h"

#include <dirent.h>
#include <fcntl.h>

#include <csignal>
#include <cstdlib>
#include <format>
#include <map>
#include <memory>

#include "base/system_files.h"
#include "base/text.h"
#include "harvest/client/board.h"

namespace millrace::harvest {
namespace {

std::vector<pid_t> numbered_entries(const std::string& folder) {
  std::vector<pid_t> numbers;
  const std::unique_ptr<DIR, int (*)(DIR*)> listing(opendir(folder.c_str()), closedir);
  while (const dirent* entry = listing ? readdir(listing.get()) : nullptr) {
    if (const auto number = parse_number(entry->d_name)) numbers.push_back(static_cast<pid_t>(*number));
  }
  return numbers;
}

std::string process_file(pid_t process, const char* name) {
  return read_system_file(std::format("/proc/{}/{}", process, name));
}

// Maps every process to its children by scanning /proc, for kernels that do not list a thread's children.
std::multimap<pid_t, pid_t> children_by_parent() {
  std::multimap<pid_t, pid_t> children;
  for (const pid_t process : numbered_entries("/proc")) {
    children.emplace(static_cast<pid_t>(system_field(process_file(process, "status"), "PPid:")), process);
  }
  return children;
}

}  // namespace

std::vector<pid_t> descendants(pid_t root) {
  static const bool listed = access("/proc/thread-self/children", R_OK) == 0;
  const auto scanned = listed ? std::multimap<pid_t, pid_t>() : children_by_parent();
  std::vector<pid_t> found = {root};
  for (std::size_t at = 0; at < found.size(); ++at) {
    const pid_t parent = found[at];
    for (auto [child, end] = scanned.equal_range(parent); child != end; ++child)
      found.push_back(child->second);
    if (!listed) continue;
    for (const pid_t thread : threads_of(parent)) {
      const std::string children = read_system_file(std::format("/proc/{}/task/{}/children", parent, thread));
      for (const std::string_view word : split(children, ' ')) {
        if (const auto child = parse_number(word)) found.push_back(static_cast<pid_t>(*child));
      }
    }
  }
  found.erase(found.begin());
  return found;
}

double resident_bytes(std::span<const pid_t> processes) {
  double kibibytes = 0;
  for (const pid_t process : processes) {
    const std::string status = process_file(process, "status");
    for (const char* key : {"RssAnon:", "RssShmem:", "VmSwap:"}) kibibytes += system_field(status, key);
  }
  return kibibytes * 1024;
}

double exact_resident_bytes(std::span<const pid_t> processes) {
  double kibibytes = 0;
  for (const pid_t process : processes) {
    const std::string maps = process_file(process, "smaps_rollup");
    if (maps.find("Pss_Anon:") == std::string::npos) kibibytes += resident_bytes({&process, 1}) / 1024;
    for (const char* key : {"Pss_Anon:", "Pss_Shmem:", "SwapPss:"}) kibibytes += system_field(maps, key);
  }
  return kibibytes * 1024;
}

std::vector<pid_t> threads_of(pid_t process) {
  return numbered_entries(std::format("/proc/{}/task", process));
}

double cpu_seconds(pid_t process) {
  clockid_t clock = 0;
  timespec time{};
  if (process <= 0 || clock_getcpuclockid(process, &clock) != 0 || clock_gettime(clock, &time) != 0) return 0;
  return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
}

double tree_cpu_seconds(std::span<const pid_t> processes) {
  // The index of cutime among the fields of /proc/PID/stat that follow the name.
  constexpr std::size_t kReapedUserTicks = 14;
  double seconds = 0;
  for (const pid_t process : processes) {
    const std::string stat = process_file(process, "stat");
    const auto fields = split(std::string_view(stat).substr(stat.rfind(')') + 1), ' ');
    seconds += cpu_seconds(process);
    for (std::size_t at = kReapedUserTicks; at < std::min(fields.size(), kReapedUserTicks + 2); ++at)
      seconds += parse_number(fields[at]).value_or(0) / static_cast<double>(sysconf(_SC_CLK_TCK));
  }
  return seconds;
}

std::vector<pid_t> gpu_users(std::vector<pid_t> processes) {
  std::erase_if(processes, [](pid_t process) {
    return process_file(process, "maps").find("/dev/nvidia") == std::string::npos;
  });
  return processes;
}

double process_queued_seconds(pid_t process) {
  double seconds = 0;
  for (const pid_t thread : threads_of(process)) {
    const std::string path = std::format("/proc/{}/task/{}/schedstat", process, thread);
    seconds += queued_seconds(Descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC)));
  }
  return seconds;
}

void kill_run(const std::string& run) {
  const std::string mark = std::format("{}={}", kRunVariable, run) + '\0';
  // A process may fork between being seen and being killed, so look again until none is found.
  for (int round = 0, found = 1; found > 0 && round < 100; ++round) {
    found = 0;
    for (const pid_t process : numbered_entries("/proc")) {
      if (process_file(process, "environ").find(mark) != std::string::npos)
        found += kill(process, SIGKILL) == 0;
    }
  }
}

}  // namespace millrace::harvest
