#pragma once

#include "coordinator/cluster_view.h"

namespace millrace::coordinator {

// What decide() is asked about one model.
struct Question {
  ClusterView view;
  plan::Objective objective = plan::Objective::kThroughput;
  int group_size = tune::kAnyGroups;
  bool one_pipeline = false;
  ForcedLayout forced;
  bool has_served = false;
};

// The inputs of a plan that drift while the workers and links stay the same.
struct Conditions {
  plan::Workload workload;
  std::map<WorkerId, double> speeds;
};

// Whether the conditions have changed enough that a plan which was not worth moving to before might be now.
bool have_drifted(const Conditions& before, const Conditions& now);

// Returns the plan that the workers in the view should serve. That is the forced layout while its workers
// cover the model. Otherwise it is the layout that they hold now, unless another gains enough to be worth
// moving layers. Takes up to about two seconds, on any thread.
plan::Outcome decide(const Question& question);

}  // namespace millrace::coordinator
