#pragma once

#include <optional>
#include <string>

// The few calls that harvesting needs from NVIDIA's driver, which is loaded at run time.
namespace millrace::harvest::cuda {

// As in "GPU-6f1c...", which NVML and CUDA_VISIBLE_DEVICES both accept. Empty without that device or a
// driver.
std::optional<std::string> device_uuid(int ordinal);

enum class Launch { kQueued, kCapturing, kFailed };

// Has the driver call `function`, on a thread of its own, once the stream's earlier work is done. Nothing is
// queued on a stream that is being captured, since a graph would call it many times.
Launch launch_host_function(void* stream, void (*function)(void*), void* argument);

// Waits for the work that this process has queued on its GPU, if any. Throws Error if that work failed.
void synchronize();

}  // namespace millrace::harvest::cuda
