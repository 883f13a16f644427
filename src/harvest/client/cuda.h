#pragma once

#include <optional>
#include <span>
#include <string>

// The few calls that harvesting needs from NVIDIA's driver, which is loaded at run time.
namespace millrace::harvest::cuda {

// As in "GPU-6f1c..." or "MIG-6f1c...", which NVML and CUDA_VISIBLE_DEVICES both accept. Empty without that
// device or a driver.
std::optional<std::string> device_uuid(int ordinal);

// Moves the processes' GPU memory to the host once their queued work has ended, and back. They must not be
// stopped meanwhile. False, with none of them moved, if the driver cannot.
bool move_to_host(std::span<const int> processes);
bool move_to_device(std::span<const int> processes);

bool is_capturing(int ordinal, void* stream);
// Has the driver call `function`, on a thread of its own, once the stream's earlier work is done. If the
// stream is being captured, every replay of the graph calls it.
bool launch_host_function(int ordinal, void* stream, void (*function)(void*), void* argument);

// Waits for the work that this process has queued on its GPU, if any. Throws Error if that work failed.
void synchronize();

}  // namespace millrace::harvest::cuda
