#pragma once

#include "coordinator/cluster_view.h"
#include "coordinator/requests.h"

namespace millrace::coordinator {

// The flow over the stages that are being served, with the members that it was solved for.
struct Flow {
  ClusterView view;
  plan::Plan plan;
};

// Solves the flow over the surveyed members' loaded stages, tells each worker its peers, and gives the
// scheduler the result. Stages of members outside the view are left to drain. Empty if no route covers the
// model. `activation_bits` is 0 to choose for each link.
std::optional<Flow> install_routes(ClusterView view, int activation_bits, Roster& roster, Requests& requests);

}  // namespace millrace::coordinator
