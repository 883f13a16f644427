#pragma once

#include <ggml-backend.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace millrace::engine {

struct Device {
  std::string name;         // cpu, cuda:0, vulkan:1, metal:0; or cuda:0,1 for several that share each layer.
  std::string description;  // The maker's name for it.
  std::string kernels;      // Such as "llama.cpp 1.0.0 AVX2 AVX512, Millrace AVX-512 VNNI".
  bool gpu = false;
  bool unified = false;          // A GPU whose memory is the main memory.
  std::uint64_t free_bytes = 0;  // For the CPU, within the control group's limit.
  std::uint64_t total_bytes = 0;
  std::uint64_t usable_bytes = 0;   // Of what is free, for weights and KV.
  std::uint64_t working_bytes = 0;  // What a stage may reserve on each GPU, besides its weights and caches.
  std::vector<ggml_backend_dev_t> handles;
};

// The GPUs that this build can use, then the CPU. Their memory is not looked at, which would take some of it.
std::vector<Device> list_devices();

// Throws InputError, naming those there are, if there is no such device. Only a GPU's name starts any
// GPU's driver.
Device find_device(std::string_view name);

}  // namespace millrace::engine
