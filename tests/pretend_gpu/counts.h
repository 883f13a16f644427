#pragma once

#include <atomic>
#include <cstdint>

namespace pretend {

// What the host has asked of all devices since the last launch.
struct Counts {
  std::atomic<std::uint64_t> bytes_to_device;
  std::atomic<std::uint64_t> bytes_to_host;
  std::atomic<std::uint64_t> saved_bytes;  // The part of those that a queued copy took from a cache of KV.
  std::atomic<std::uint64_t> blocking_copies;
  std::atomic<std::uint64_t> allocations;  // Of device memory and of pinned memory.
  std::atomic<std::uint64_t> builds;       // Graphs that ggml's scheduler has laid out.
};
Counts& counts();

struct Launch {
  const char* how = "direct";  // Or "capture", or "replay".
  // Of a query and a key, summed over the attention nodes: all that their masks cover, and those not masked.
  std::uint64_t pairs = 0;
  std::uint64_t needed_pairs = 0;
  std::int64_t widest = 0;  // The most queries in one slice of an attention node.
  std::int64_t tokens = 0;  // The most that any matrix multiplies.
  std::uint64_t held_bytes = 0;
};

// Adds the launch to the log, with the counts and this thread's own processor time since its last.
void log_launch(const Launch& launch);

// While one exists, this thread does the device's work, which is no part of its own time.
class DeviceWork {
 public:
  DeviceWork();
  DeviceWork(const DeviceWork&) = delete;
  ~DeviceWork();
};

}  // namespace pretend
