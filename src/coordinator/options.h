#pragma once

#include <string>

#include "base/files.h"
#include "plan/plan.h"
#include "schedule/scheduler.h"
#include "tune/context.h"
#include "tune/tune.h"

namespace millrace::coordinator {

// The settings of the whole pool.
struct PoolOptions {
  int wait_for = 1;  // The first plan waits for this many workers.
  // How many workers the server starts itself. While the cluster has no others, they form one pipeline.
  int local_workers = 0;
  // How long an absent machine is waited for, and how long a request waits that cannot be served.
  double max_wait_s = 150;
  // A request waits only this long for a model that has never been served, and that no missing machine held.
  double first_wait_s = 10;
  std::string secret;  // It keys the names of stored segments, so that a name gives away no tokens.
};

// The settings of one model. An embedding model uses only `context_tokens` and `max_requests`.
struct Options {
  int context_tokens = 0;
  bool context_is_flexible = false;  // The planner may choose to announce a shorter context.
  // While a machine is missing, the usable context may shrink, but not below this.
  int least_context_tokens = tune::kLeastContextTokens;
  std::string kv_type = "auto";
  int activation_bits = 32;  // 0 lets the coordinator choose for each link.
  int max_requests = 1024;   // The most requests that may be open, running or waiting.
  plan::Objective objective = plan::Objective::kBalanced;
  int group_size = tune::kAnyGroups;
  fs::path forced_plan;
  schedule::Options scheduling;

  bool operator==(const Options&) const = default;
};

}  // namespace millrace::coordinator
