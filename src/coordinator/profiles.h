#pragma once

#include <span>

#include "coordinator/cluster_view.h"

namespace millrace::coordinator {

// What is known of one worker's costs.
struct Timing {
  const cluster::Profile* profile = nullptr;  // What the worker measured when it joined.
  double speed = 1;  // The speed of the worker's recent real work, as a multiple of what `profile` predicts.
  std::string kind;  // Equal for workers that should be equally fast; may be empty.
};

// Returns the worker's profile, corrected by its measured speed. Workers of the same kind and of similar
// speed all get the mean of their profiles, since their differences are noise that would make an even split
// uneven.
std::shared_ptr<const cluster::Profile> refined_profile(const Timing& own, std::span<const Timing> all);

// Gives each machine of the view its refined profile.
void refine_profiles(const Cluster& cluster, ModelId model, ClusterView& view);

}  // namespace millrace::coordinator
