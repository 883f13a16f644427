#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cluster/footprint.h"
#include "cluster/profile.h"

namespace millrace::cluster {

// What small batches and expert models lose beside the roofline.
struct Overheads {
  double layer_s = 0;       // The time to start one layer's kernels.
  double routing_s = 0;     // The further time in a layer for each expert that a token chooses.
  double least_tokens = 1;  // Unpacking the weights takes as long as a matmul with this many tokens.
  // The factor by which arithmetic slows when each expert has only a few of the tokens.
  double expert_slowness = 1;
};

// A maker's figures for one accelerator, and the shares of them that inference reaches.
struct Device {
  std::string name;
  std::uint64_t memory_bytes = 0;
  double memory_bytes_per_s = 0;
  double flops = 0;  // Dense 16-bit multiplications and additions a second.
  double memory_efficiency = 0.8;
  double compute_efficiency = 0.5;
  double interconnect_bytes_per_s = 8e9;  // The bandwidth between two such devices in one machine.
  int count = 1;                          // How many such devices share each layer.
  Overheads overheads;
  bool is_gpu = true;
};

// How far the catalogue is from published results that it was not fitted to; see docs/planning-results.md.
inline constexpr std::string_view kCatalogueErrors =
    "on published results, one stream was usually within 9% and at worst 22% off, and a prompt 12% and 45%; "
    "figures for many users are unchecked";

// The share of a device's memory that weights and KV may take; the rest is working space.
inline constexpr double kUsableMemoryShare = 0.9;

const std::vector<Device>& catalogue();

// Looks in `added`, then in the catalogue, ignoring case, spaces and dashes. "T4x4" is four T4 in one
// machine.
std::optional<Device> find_device(std::string_view name, const std::vector<Device>& added = {});

// The costs that the device's memory speed and arithmetic rate allow.
Profile roofline(const Device& device, const Footprint& model);

}  // namespace millrace::cluster
