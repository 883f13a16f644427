#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace millrace::engine {

struct Device {
  std::string name;         // cpu, cuda:0, vulkan:1, metal:0
  std::string description;  // The maker's name for it.
  std::string kernels;      // Such as "ggml 0.27.0 AVX2 AVX512, Millrace AVX-512 VNNI".
  bool gpu = false;
  std::uint64_t free_bytes = 0;  // For the CPU, within the control group's limit.
  std::uint64_t total_bytes = 0;
};

// The GPUs that this build can use, then the CPU.
std::vector<Device> list_devices();

// Throws InputError, naming those there are, if there is no such device.
Device find_device(std::string_view name);

}  // namespace millrace::engine
