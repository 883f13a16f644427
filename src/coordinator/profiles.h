#pragma once

#include <span>

#include "coordinator/cluster_view.h"

namespace millrace::coordinator {

// What is known of one worker's costs.
struct Timing {
  const cluster::Profile* profile = nullptr;  // What the worker measured when it joined.
  double speed = 1;                           // The speed of its recent real work, against that profile.
  std::string kind;                           // Equal for workers that should be equally fast; may be empty.
};

// The profile corrected by the measured speed. Workers of one kind and about one speed get their mean, since
// what sets those apart is noise, which would tilt an even split.
std::shared_ptr<const cluster::Profile> refined_profile(const Timing& own, std::span<const Timing> all);

// Gives each machine of the view its refined profile.
void refine_profiles(const Cluster& cluster, ModelId model, ClusterView& view);

}  // namespace millrace::coordinator
