#pragma once

#include "coordinator/memory.h"

namespace millrace::coordinator {

// Some of the cluster's workers, as a planning problem for one language model. It is a copy, with no
// references into the Cluster.
struct ClusterView {
  plan::Problem problem;
  std::vector<WorkerId> workers;  // In the order of the problem's machines.
  plan::Layout serving;
  // Like `serving`, except that a worker which is preparing a newer stage is shown with that stage.
  plan::Layout held;

  [[nodiscard]] int machine_of(WorkerId worker) const;  // -1 for a worker that is not in the view.
};

// `memory` names the workers, which must all be measured, and gives each one's memory.
ClusterView take_view(const Cluster& cluster, ModelId id, const ModelSpec& model, int context_tokens,
                      const plan::Workload& workload, const std::map<WorkerId, Memory>& memory);

// Whether some machine holds each layer. Links are not considered.
bool covers(const plan::Layout& layout, int layers);

// Like plan::score_layout(), but if no pipeline is complete, stages of different pipelines may form a route
// together.
plan::Outcome score_remains(const plan::Problem& problem, plan::Layout layout);

}  // namespace millrace::coordinator
