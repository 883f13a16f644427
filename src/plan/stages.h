#pragma once

#include <optional>
#include <vector>

#include "plan/estimate.h"
#include "plan/layout.h"

// Reading a layout as pipelines of stages.
namespace millrace::plan {

// The machines in use, grouped by Placement::pipeline.
std::vector<std::vector<int>> pipelines_of(const Layout& layout);

// `machines` in order of their layers, with those that hold the same layers in one stage.
std::vector<Replicas> stages_of(const Layout& layout, std::vector<int> machines);

// The first run of layers that no machine holds.
std::optional<LayerRange> find_hole(const Layout& layout, int layers);

// The weights that a machine must load to go from `before` to `after`.
std::uint64_t bytes_to_load(const cluster::Footprint& model, LayerRange before, LayerRange after);

}  // namespace millrace::plan
