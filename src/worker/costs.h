#pragma once

#include <span>

#include "cluster/profile.h"
#include "engine/measure.h"

namespace millrace::worker {

cluster::Profile profile_of(const engine::Costs& costs);

// What `profile` says a batch takes on a stage that holds `layers` of `model_layers`.
double batch_seconds(const cluster::Profile& profile, LayerRange layers, int model_layers,
                     std::span<const engine::Entry> batch);

}  // namespace millrace::worker
