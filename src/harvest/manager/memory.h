#pragma once

#include <sys/types.h>

#include <map>
#include <optional>
#include <span>
#include <string>

namespace millrace::harvest {

struct MemoryReading {
  double total_bytes = 0;
  double used_bytes = 0;
  std::map<pid_t, double> by_process;  // The bytes that each process uses. Only a GPU's reading has them.

  [[nodiscard]] double bytes_of(std::span<const pid_t> processes) const;
};

// The host's memory, or that of the control group around this process if it has less left.
MemoryReading read_host_memory();

// Reads a GPU's memory through NVML, which is loaded at run time. Returns nothing if NVML or the GPU is
// missing.
std::optional<MemoryReading> read_gpu_memory(const std::string& uuid);

}  // namespace millrace::harvest
