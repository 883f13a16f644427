#include "plan/stages.h"

#include <algorithm>
#include <map>

namespace millrace::plan {

std::vector<std::vector<int>> pipelines_of(const Layout& layout) {
  std::map<int, std::vector<int>> members;
  for (int i = 0; i < std::ssize(layout); ++i) {
    if (!layout[i].layers.empty()) members[layout[i].pipeline].push_back(i);
  }
  std::vector<std::vector<int>> pipelines;
  pipelines.reserve(members.size());
  for (auto& entry : members) pipelines.push_back(std::move(entry.second));
  return pipelines;
}

std::vector<Replicas> stages_of(const Layout& layout, std::vector<int> machines) {
  std::ranges::stable_sort(machines, {},
                           [&](int i) { return std::pair(layout[i].layers.begin, layout[i].layers.end); });
  std::vector<Replicas> stages;
  for (const int machine : machines) {
    if (stages.empty() || layout[stages.back().machines[0]].layers != layout[machine].layers) {
      stages.push_back({.layers = layout[machine].layers.size()});
    }
    stages.back().machines.push_back(machine);
  }
  return stages;
}

std::optional<LayerRange> find_hole(const Layout& layout, int layers) {
  const auto held = [&](int layer) {
    return std::ranges::any_of(layout,
                               [&](const Placement& placement) { return placement.layers.contains(layer); });
  };
  LayerRange hole;
  while (hole.begin < layers && held(hole.begin)) ++hole.begin;
  for (hole.end = hole.begin; hole.end < layers && !held(hole.end);) ++hole.end;
  return hole.empty() ? std::nullopt : std::optional(hole);
}

std::uint64_t bytes_to_load(const cluster::Footprint& model, LayerRange before, LayerRange after) {
  const LayerRange kept{std::max(before.begin, after.begin), std::min(before.end, after.end)};
  return model.weight_bytes(after) - model.weight_bytes(kept);
}

}  // namespace millrace::plan
