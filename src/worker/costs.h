#pragma once

#include "cluster/stage_costs.h"
#include "engine/measure.h"

namespace millrace::worker {

cluster::Profile profile_of(const engine::Costs& costs);

// What a worker has measured for one model.
struct Costs {
  cluster::Footprint model;
  cluster::Profile profile;
  cluster::Host host;
};

// How long the stage should take for the batch, which is not empty.
double batch_seconds(const cluster::StageCosts& costs, std::span<const engine::BatchEntry> batch);

}  // namespace millrace::worker
