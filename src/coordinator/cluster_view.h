#pragma once

#include "coordinator/options.h"
#include "coordinator/roster.h"
#include "model/shape.h"

namespace millrace::coordinator {

// Some of the cluster's members at one moment, as the planner takes them. It refers to nothing live, so it
// can go to another thread.
struct ClusterView {
  plan::Problem problem;
  std::vector<MemberId> members;  // In the order of the problem's machines.
  plan::Layout serving;
  plan::Layout held;  // As `serving`, with what is being prepared or was kept from an earlier coordinator.
};

struct ViewTerms {
  const cluster::Footprint& model;
  std::string model_hash;
  int context_tokens = 0;
  plan::Workload workload;
  bool for_division = false;  // All that each worker offers, whatever this model needs or has been allotted.
};

// Members that have not been measured are left out whatever `include` says.
ClusterView take_view(const Roster& roster, const ViewTerms& terms,
                      const std::function<bool(const Member&)>& include);

// Whether every layer has a holder, linked or not.
bool covers(const plan::Layout& layout, int layers);

// As plan::score_layout(), but the remains of several pipelines may make one route together.
plan::Outcome score_remains(const plan::Problem& problem, plan::Layout layout);

}  // namespace millrace::coordinator
