#pragma once

#include <vector>

#include "base/random.h"
#include "sim/agenda.h"
#include "sim/simulate.h"

namespace millrace::sim {

struct HelixLink {
  int from = cluster::kCoordinator;
  int to = cluster::kCoordinator;
  int layers = 0;  // The number of layers that `to` runs for passes that come over this link.
  double flow = 0;
  Wire wire;
  double counter = 0;        // The link's counter in Helix's round-robin.
  double priority = 0.05;    // The link's priority in Swarm's routing.
  double estimate_s = 0.05;  // Swarm's estimate of the link's delay.
};

struct HelixNode {
  LayerRange layers;
  int host_expert_layers = 0;
  cluster::StageLimits limits;
  int prompt_max_tokens = 0;
  double kv_capacity = 0;  // Counted in KV entries; an entry is one token in one layer.
  double kv_reserved = 0;
  double kv_used = 0;
  int waiting = 0;  // Passes that have arrived and not yet run a layer.
};

// The routing of Helix (Mei et al., ASPLOS 2025) and of the three baselines in its evaluation.
class HelixRouter {
 public:
  HelixRouter(const plan::Problem& problem, const plan::Plan& plan, const Options& options, bool online);

  [[nodiscard]] HelixNode& node(int machine) { return nodes_[machine]; }

  // Chooses a whole route by Helix's policy, and reserves its KV. The route is empty if the request is
  // dropped.
  std::vector<HelixLink*> reserve_route(int prompt_tokens);
  void release_route(const std::vector<HelixLink*>& route, int prompt_tokens);
  // The reserved share of the KV of whichever layer has most reserved.
  [[nodiscard]] double worst_layer_share() const;
  // The tokens that the layer with the least KV can hold.
  [[nodiscard]] double least_layer_tokens() const;

  // Chooses, by a baseline's policy, the next link for a prompt that leaves `machine`.
  HelixLink* choose_link(int machine, double now_s);

 private:
  void set_rates(const plan::Problem& problem);
  [[nodiscard]] double expected_tokens(int prompt_tokens) const;
  [[nodiscard]] std::vector<double> by_layer(double HelixNode::* entries) const;

  Policy policy_;
  bool online_;
  int layers_;
  Random random_;
  std::vector<HelixNode> nodes_;
  // The outgoing links of the coordinator, and then those of each machine.
  std::vector<std::vector<HelixLink>> links_;
};

}  // namespace millrace::sim
