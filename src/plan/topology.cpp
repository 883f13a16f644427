#include "plan/topology.h"

#include <algorithm>

#include "cluster/helix_costs.h"

namespace millrace::plan {
namespace {

static_assert(static_cast<schedule::StageId>(cluster::kCoordinator) == schedule::kCoordinator);

schedule::BatchLimits limits_of(const Problem& problem, int machine, LayerRange layers) {
  const auto helix = cluster::HelixCosts::of(problem.cluster.machine(machine));
  if (!helix) return {.decodes = problem.max_batch};
  return {helix->batch_tokens(layers.size()), helix->limits(layers.size()).decode_max_tokens};
}

}  // namespace

cluster::StageCosts stage_costs(const Problem& problem, int machine, LayerRange layers,
                                int billed_slice_tokens) {
  const Holding holding = holding_of(problem, machine, layers);
  return {problem.cluster.machine(machine),
          problem.model,
          layers,
          {holding.host_expert_layers, holding.expert_cache_bytes},
          billed_slice_tokens};
}

schedule::StageStore store_of(const cluster::Footprint& model, LayerRange layers) {
  const cluster::Totals totals = model.totals(layers);
  return {.token_bytes = static_cast<double>(totals.kv_bytes),
          .state_bytes = static_cast<double>(totals.snapshot_bytes) / (kSnapshotKinds - 1)};
}

schedule::Edge edge_between(const Problem& problem, int from, int to, int cut) {
  const cluster::Link& link = problem.cluster.link(from, to);
  double bytes_per_s = link.bytes_per_s;
  for (const int end : {from, to}) {
    if (end == cluster::kCoordinator) continue;
    bytes_per_s = std::min(bytes_per_s, problem.cluster.machine(end).nic_bytes_per_s.value_or(bytes_per_s));
  }
  const bool carries_ids = from == cluster::kCoordinator || to == cluster::kCoordinator;
  const auto bytes = static_cast<double>(carries_ids ? sizeof(Token) : problem.model.activation_bytes(cut));
  return {.from = static_cast<schedule::StageId>(from),
          .to = static_cast<schedule::StageId>(to),
          .latency_s = link.latency_s,
          .token_s = bytes / bytes_per_s};
}

schedule::Topology make_topology(const Problem& machines, const Plan& members,
                                 std::span<const schedule::StageId> ids) {
  const Problem problem = with_groups(machines, groups_in(members.layout()));
  const Plan plan = leaders_only(members);
  const auto id = [&](int machine) {
    return machine == cluster::kCoordinator || ids.empty() ? static_cast<schedule::StageId>(machine)
                                                           : ids[machine];
  };
  schedule::Topology topology{.layers = problem.model.layers,
                              .needs_snapshots = problem.model.needs_snapshots};
  std::vector<int> firsts;
  std::vector<int> lasts;
  for (int i = 0; i < std::ssize(plan.nodes); ++i) {
    const Node& node = plan.nodes[i];
    if (node.layers.empty()) continue;
    const auto blocks = static_cast<int>(std::min<std::int64_t>(node.kv_blocks, 1 << 26));
    auto seconds = std::bind_front(&cluster::StageCosts::seconds, stage_costs(problem, i, node.layers));
    topology.stages.push_back(
        {id(i), node.layers, blocks, std::move(seconds), limits_of(problem, i, node.layers), node.sequences});
    topology.stages.back().store = store_of(problem.model, node.layers);
    if (node.layers.begin == 0) firsts.push_back(i);
    if (node.layers.end == topology.layers) lasts.push_back(i);
  }
  for (const Edge& planned : plan.edges) {
    const schedule::Edge edge = edge_between(problem, planned.from, planned.to, cut_of(plan.nodes, planned));
    topology.edges.push_back(
        {id(planned.from), id(planned.to), planned.route_share, edge.latency_s, edge.token_s});
  }
  for (const int last : lasts) {
    for (const int first : firsts) {
      const cluster::Link& link = problem.cluster.link(last, first);
      if (last != first && link.exists())
        topology.returns.push_back({id(last), id(first), 0, link.latency_s});
    }
  }
  return topology;
}

}  // namespace millrace::plan
