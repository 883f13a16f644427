#pragma once

#include "cluster/cluster.h"
#include "engine/measure.h"

namespace millrace::worker {

cluster::Profile profile_of(const engine::Costs& costs);

// What a worker has measured for one model.
struct Costs {
  cluster::Footprint model;
  cluster::Profile profile;
  cluster::Host host;
};

// How long a stage of these layers should take for the batch.
double batch_seconds(const Costs& costs, LayerRange layers, int host_expert_layers,
                     std::uint64_t expert_cache_bytes, std::span<const engine::BatchEntry> batch);

}  // namespace millrace::worker
