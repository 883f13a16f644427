#pragma once

#include "coordinator/cluster_view.h"

namespace millrace::coordinator {

// The maximum flow over a language model's serving stages, with the workers that it was solved for.
struct Flow {
  ClusterView view;
  plan::Plan plan;
  std::vector<StageId> stages;  // The stage of each of the view's machines.
};

// Empty if no route through these stages covers the model.
std::optional<Flow> solve_flow(const Cluster& cluster, ModelId id, const ModelSpec& model,
                               const plan::Workload& workload, const std::vector<const Stage*>& stages);

// The links that carry some of the flow. A worker measures its link to the coordinator for both directions.
std::vector<LinkEnds> links_in_use(const Flow& flow);

// What the scheduler is told: the flow, and beside it the serving stages that are draining or away.
schedule::Topology topology_of(const Cluster& cluster, ModelId id, const ModelSpec& model,
                               const std::optional<Flow>& flow);

// Tells each worker which stages it sends to in the topology. An `activation_bits` of 0 chooses the bits for
// each link. A link that the flow no longer uses stays open until its stage is unloaded, for the sequences
// that are still on it.
void open_links(Cluster& cluster, const schedule::Topology& topology, const std::optional<Flow>& flow,
                int activation_bits);

// Sends the worker its list of peers, with their present addresses.
void send_peers(const Cluster& cluster, const Worker& worker);

}  // namespace millrace::coordinator
