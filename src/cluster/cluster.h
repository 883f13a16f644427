#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cluster/device.h"
#include "cluster/profile.h"

namespace millrace::cluster {

inline constexpr int kMaxMachines = 2000;
// Stands for the coordinator wherever a machine's index is expected.
inline constexpr int kCoordinator = -1;

// The main memory beside a GPU, where experts go that the GPU has no room for.
struct Host {
  std::uint64_t memory_bytes = 0;
  double bytes_per_s = 50e9;

  auto operator<=>(const Host&) const = default;
};

struct Machine {
  std::string name;
  std::string type;  // A device of the catalogue, or the name of a profile.
  std::string region;
  std::uint64_t memory_bytes = 0;  // The memory for weights and KV together; 0 if not known.
  std::optional<int> max_layers;
  std::optional<double> price_per_hour;
  // The network card's limit in each direction, over all the machine's links.
  std::optional<double> nic_bytes_per_s;
  std::shared_ptr<const Profile> profile;  // Null while its costs are not known.
  std::string place;                       // Where a file defines the machine, for error messages.
  Host host;
  bool is_gpu = false;
  bool is_estimated = false;  // The profile comes from the maker's figures, not from measurement.
  bool may_group = true;
  // For a machine that stands for a group, the bytes of `memory_bytes` that one byte of cache takes.
  double cache_factor = 1;
};

// One direction between two machines.
struct Link {
  double bytes_per_s = 0;  // 0: there is no link.
  double latency_s = 0;    // One way.

  [[nodiscard]] bool exists() const { return bytes_per_s > 0; }
  bool operator==(const Link&) const = default;
};

class Cluster {
 public:
  Cluster() = default;
  // Every link, the coordinator's too, starts as `link`. Throws InputError past kMaxMachines.
  explicit Cluster(std::vector<Machine> machines, Link link = {});

  [[nodiscard]] int size() const { return static_cast<int>(machines_.size()); }
  [[nodiscard]] const std::vector<Machine>& machines() const { return machines_; }
  [[nodiscard]] const Machine& machine(int index) const { return machines_[index]; }
  [[nodiscard]] Machine& machine(int index) { return machines_[index]; }
  [[nodiscard]] std::optional<int> find(std::string_view name) const;
  // A machine's name, or "coordinator".
  [[nodiscard]] std::string name(int index) const;

  // Either end may be kCoordinator.
  [[nodiscard]] const Link& link(int from, int to) const { return links_[slot(from, to)]; }
  void set_link(int from, int to, Link link) { links_[slot(from, to)] = link; }

  std::vector<Device> devices;  // The devices that the cluster file adds to the catalogue.

 private:
  [[nodiscard]] std::size_t slot(int from, int to) const {
    return (from + 1) * (machines_.size() + 1) + to + 1;
  }

  std::vector<Machine> machines_;
  std::vector<Link> links_{1};
};

}  // namespace millrace::cluster
