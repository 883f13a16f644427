#include "harvest/manager/memory.h"

#include <climits>
#include <vector>

#include "base/files.h"
#include "base/system.h"
#include "base/system_files.h"
#include "harvest/client/library.h"

namespace millrace::harvest {
namespace {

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
  static const ControlGroups groups;
  const MemoryUse use = groups.memory();
  return {use.total_bytes, use.used_bytes};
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

}  // namespace millrace::harvest
