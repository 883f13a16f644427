#pragma once

#include <ggml-backend.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace millrace::engine {

struct Device {
  std::string name;         // cpu, cuda:0, vulkan:1, metal:0; or cuda:0,1 for several that share each layer.
  std::string description;  // The maker's name for the device.
  std::string kernels;      // Such as "llama.cpp 1.0.0 AVX2 AVX512, Millrace AVX-512 VNNI".
  bool gpu = false;
  bool unified = false;          // Whether this is a GPU whose memory is the main memory.
  std::uint64_t free_bytes = 0;  // For the CPU, within the control group's limit.
  std::uint64_t total_bytes = 0;
  std::uint64_t usable_bytes = 0;   // The part of the free memory that weights and KV may take.
  std::uint64_t working_bytes = 0;  // What a stage may reserve on each GPU, besides its weights and caches.
  std::vector<ggml_backend_dev_t> handles;
};

// Lists the GPUs that this build can use, then the CPU. The memory fields stay 0, since querying a GPU's
// memory would use some of it.
std::vector<Device> list_devices();

// Finds a device by name, or throws InputError listing the devices that exist. Asking for the CPU starts no
// GPU driver.
Device find_device(std::string_view name);

}  // namespace millrace::engine
