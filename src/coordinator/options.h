#pragma once

#include <string>

#include "base/files.h"
#include "plan/plan.h"
#include "schedule/scheduler.h"
#include "tune/tune.h"

namespace millrace::coordinator {

// For one language model.
struct Options {
  int context_tokens = 0;
  bool context_may_shrink = false;  // To what the workers have memory for.
  std::string kv_type = "auto";
  int activation_bits = 32;  // 0 chooses for each link.
  int max_requests = 1024;   // Running and waiting together.

  int wait_for = 1;       // The first plan waits for this many workers.
  int local_workers = 0;  // While the cluster is just these, they form one pipeline.
  plan::Objective objective = plan::Objective::kBalanced;
  int group_size = tune::kAnyGroups;
  fs::path forced_plan;
  schedule::Options scheduling;
};

}  // namespace millrace::coordinator
