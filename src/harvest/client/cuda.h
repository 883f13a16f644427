#pragma once

#include <optional>
#include <span>
#include <string>

// The few calls that harvesting needs from NVIDIA's driver, which is loaded at run time.
namespace millrace::harvest::cuda {

// Returns the device's UUID, as in "GPU-6f1c..." or "MIG-6f1c...", which NVML and CUDA_VISIBLE_DEVICES both
// accept. The result is empty if the device or the driver is missing.
std::optional<std::string> device_uuid(int ordinal);

// These functions move the processes' GPU memory to the host once their queued work has ended, and back to
// the device. The processes must not be stopped meanwhile. Both return false, with no process moved, if the
// driver cannot do it.
bool move_to_host(std::span<const int> processes);
bool move_to_device(std::span<const int> processes);

bool is_capturing(int ordinal, void* stream);
// Has the driver call `function`, on a thread of its own, once the stream's earlier work is done. If the
// stream is being captured, every replay of the graph calls it.
bool launch_host_function(int ordinal, void* stream, void (*function)(void*), void* argument);

// Waits for the work that this process has queued on its GPU, if any. Throws Error if that work failed.
void synchronize();

}  // namespace millrace::harvest::cuda
