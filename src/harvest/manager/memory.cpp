#include "harvest/manager/memory.h"

#include <climits>
#include <vector>

#include "base/files.h"
#include "base/system.h"
#include "base/text.h"
#include "harvest/client/library.h"
#include "harvest/manager/processes.h"

namespace millrace::harvest {
namespace {

// A control group with a memory limit, and the names that its version of cgroups uses.
struct Group {
  fs::path folder;
  const char* limit;
  const char* usage;
  const char* cache_prefix;

  [[nodiscard]] double number(const char* file) const {
    return parse_number(read_system_file(folder / file)).value_or(0);
  }
};

// Slurm and Kubernetes may set the limit on any ancestor of the group that holds this process.
std::vector<Group> limited_groups(double host_bytes) {
  std::vector<Group> groups;
  const std::string memberships = read_system_file("/proc/self/cgroup");
  for (const std::string_view line : split(memberships, '\n')) {
    const std::vector<std::string_view> fields = split(line, ':');
    if (fields.size() < 3 || !(fields[1].empty() || fields[1] == "memory")) continue;
    const Group root = fields[1].empty() ? Group{"/sys/fs/cgroup", "memory.max", "memory.current", ""}
                                         : Group{"/sys/fs/cgroup/memory", "memory.limit_in_bytes",
                                                 "memory.usage_in_bytes", "total_"};
    for (fs::path path = fs::path(fields[2]).relative_path();; path = path.parent_path()) {
      Group group = root;
      group.folder /= path;
      if (const double limit = group.number(group.limit); limit > 0 && limit < host_bytes)
        groups.push_back(group);
      if (path.empty()) break;
    }
  }
  return groups;
}

// The layouts of nvmlMemory_t and nvmlProcessInfo_v2_t.
struct NvmlMemory {
  unsigned long long total, free, used;
};
struct NvmlProcess {
  unsigned pid;
  unsigned long long used;
  unsigned gpu_instance, compute_instance;
};

struct Nvml {
  using ListProcesses = LibraryCall<void*, unsigned*, NvmlProcess*>;

  void* library = dlopen("libnvidia-ml.so.1", RTLD_NOW);
  bool ready = LibraryCall<>(library, "nvmlInit_v2")() == 0;
  LibraryCall<const char*, void**> device{library, "nvmlDeviceGetHandleByUUID"};
  LibraryCall<void*, NvmlMemory*> memory{library, "nvmlDeviceGetMemoryInfo"};
  ListProcesses processes{library, "nvmlDeviceGetComputeRunningProcesses_v3"};
  ListProcesses mps_clients{library, "nvmlDeviceGetMPSComputeRunningProcesses_v3"};
};

}  // namespace

double MemoryReading::bytes_of(std::span<const pid_t> processes) const {
  double bytes = 0;
  for (const pid_t process : processes) {
    if (const auto found = by_process.find(process); found != by_process.end()) bytes += found->second;
  }
  return bytes;
}

MemoryReading read_host_memory() {
  const std::string text = read_system_file("/proc/meminfo");
  MemoryReading host{.total_bytes = 1024 * system_field(text, "MemTotal:")};
  host.used_bytes = host.total_bytes - 1024 * system_field(text, "MemAvailable:");
  static const std::vector<Group> groups = limited_groups(host.total_bytes);
  for (const Group& group : groups) {
    const std::string counts = read_system_file(group.folder / "memory.stat");
    const double total_bytes = group.number(group.limit);
    double used_bytes = group.number(group.usage);
    for (const char* cache : {"active_file ", "inactive_file "}) {
      used_bytes -= system_field(counts, std::string(group.cache_prefix) + cache);
    }
    if (total_bytes > 0 && total_bytes - used_bytes < host.total_bytes - host.used_bytes) {
      host = {total_bytes, used_bytes};
    }
  }
  return host;
}

std::optional<MemoryReading> read_gpu_memory(const std::string& uuid) {
  static const Nvml nvml;
  void* device = nullptr;
  NvmlMemory memory{};
  if (!nvml.ready || nvml.device(uuid.c_str(), &device) != 0 || nvml.memory(device, &memory) != 0) {
    return std::nullopt;
  }
  MemoryReading reading{static_cast<double>(memory.total), static_cast<double>(memory.total - memory.free)};
  for (const Nvml::ListProcesses* list : {&nvml.processes, &nvml.mps_clients}) {
    std::vector<NvmlProcess> processes(256);
    auto count = static_cast<unsigned>(processes.size());
    if ((*list)(device, &count, processes.data()) != 0) continue;
    for (const NvmlProcess& process : std::span(processes).first(count)) {
      if (process.used != ULLONG_MAX)
        reading.by_process[static_cast<pid_t>(process.pid)] = static_cast<double>(process.used);
    }
  }
  return reading;
}

bool mps_is_running() {
  std::error_code unreadable;
  return fs::exists(fs::path(environment("CUDA_MPS_PIPE_DIRECTORY").value_or("/tmp/nvidia-mps")) / "control",
                    unreadable);
}

}  // namespace millrace::harvest
