#include "cluster/cluster.h"

#include <algorithm>

#include "base/error.h"

namespace millrace::cluster {

Cluster::Cluster(std::vector<Machine> machines, Link link) : machines_(std::move(machines)) {
  if (size() > kMaxMachines)
    throw InputError("{} machines are more than the limit of {}", size(), kMaxMachines);
  links_.assign((machines_.size() + 1) * (machines_.size() + 1), link);
  for (int i = kCoordinator; i < size(); ++i) set_link(i, i, {});
}

std::optional<int> Cluster::find(std::string_view name) const {
  const auto found = std::ranges::find(machines_, name, &Machine::name);
  if (found == machines_.end()) return std::nullopt;
  return static_cast<int>(found - machines_.begin());
}

std::string Cluster::name(int index) const {
  return index == kCoordinator ? "coordinator" : machines_[index].name;
}

}  // namespace millrace::cluster
