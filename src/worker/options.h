#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/files.h"
#include "engine/devices.h"
#include "store/store.h"
#include "wire/address.h"

namespace millrace::worker {

struct Options {
  wire::Address coordinator;
  std::string name;
  bool name_is_chosen = false;
  engine::Device device;
  int threads = 1;
  std::optional<std::uint64_t> memory_bytes;  // For weights and KV; by default most of what is free.
  // For a GPU's snapshots, and the experts that it has no room for; by default most of what is free, unless
  // `memory_bytes` is set.
  std::optional<std::uint64_t> host_memory_bytes;
  int max_layers = 0;
  std::optional<std::uint64_t> kv_disk_bytes;  // For the store of conversations; 0 turns it off.
  double kv_max_age_s = store::kDefaultMaxAgeS;
  // Where peers connect. By default, any port of the interface through which the worker joined.
  std::optional<wire::Address> listen;
  std::optional<wire::Address> advertise;
  std::vector<fs::path> models;     // GGUFs that this machine already has.
  bool beside_coordinator = false;  // The worker can read the coordinator's own files.
  bool only_drafts = false;         // The coordinator has started this worker for one draft model.

  bool harvest = false;
  double latency_budget_s = 0;

  fs::path timed_profile;  // If set, the worker waits as this profile says instead of computing.
  int timed_width = 0;     // The width of a timed worker's activations; 0 for the model's own.
};

}  // namespace millrace::worker
