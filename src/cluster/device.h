#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cluster/footprint.h"
#include "cluster/profile.h"

namespace millrace::cluster {

// A maker's figures for one accelerator, and the shares of them that inference reaches.
struct Device {
  std::string name;
  std::uint64_t memory_bytes = 0;
  double memory_bytes_per_s = 0;
  double flops = 0;  // Dense 16-bit multiplications and additions a second.
  double memory_efficiency = 0.8;
  double compute_efficiency = 0.5;
  double interconnect_bytes_per_s = 8e9;  // Between two of them in one machine.
  int count = 1;                          // How many of them share each layer.
};

// The share of a device's memory that weights and KV may take; the rest is working space.
inline constexpr double kUsableMemoryShare = 0.9;

const std::vector<Device>& catalogue();

// Looks in `added`, then in the catalogue, ignoring case, spaces and dashes. "T4x4" is four T4 in one
// machine.
std::optional<Device> find_device(std::string_view name, const std::vector<Device>& added = {});

// The costs that the device's memory speed and arithmetic rate allow.
Profile roofline(const Device& device, const Footprint& model);

}  // namespace millrace::cluster
