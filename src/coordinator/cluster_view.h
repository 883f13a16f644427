#pragma once

#include "coordinator/memory.h"

namespace millrace::coordinator {

// Some of the cluster's workers, as the planner of one language model takes them. It refers to nothing live.
struct ClusterView {
  plan::Problem problem;
  std::vector<WorkerId> workers;  // In the order of the problem's machines.
  plan::Layout serving;
  plan::Layout held;  // The same layout, but with the stages that are being prepared where there are any.

  [[nodiscard]] int machine_of(WorkerId worker) const;  // -1 for a worker that is not in the view.
};

// `memory` names the workers, which must all be measured, and gives each one's memory.
ClusterView take_view(const Cluster& cluster, ModelId id, const ModelSpec& model, int context_tokens,
                      const plan::Workload& workload, const std::map<WorkerId, Memory>& memory);

// Whether every layer has a holder, linked or not.
bool covers(const plan::Layout& layout, int layers);

// As plan::score_layout(), but the remains of several pipelines may make one route together.
plan::Outcome score_remains(const plan::Problem& problem, plan::Layout layout);

}  // namespace millrace::coordinator
