#include "sim/topology.h"

#include <algorithm>

#include "sim/costs.h"

namespace millrace::sim {
namespace {

constexpr int kHelixPromptTokens = 2048;

static_assert(static_cast<schedule::StageId>(cluster::kCoordinator) == schedule::kCoordinator);

schedule::BatchLimits limits_of(const plan::Problem& problem, int machine, LayerRange layers) {
  const std::vector<cluster::StageLimits>& rows = problem.cluster.machine(machine).profile->limits;
  if (rows.empty()) return {.decodes = problem.max_batch};
  const cluster::StageLimits& row = rows[std::min<std::size_t>(layers.size(), rows.size()) - 1];
  return {kHelixPromptTokens * row.prompt_max_requests, row.decode_max_tokens};
}

}  // namespace

schedule::Edge make_edge(const plan::Problem& problem, int from, int to, int cut) {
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

schedule::Topology make_topology(const plan::Problem& machines, const plan::Plan& members,
                                 std::span<const schedule::StageId> ids) {
  const plan::Problem problem = plan::with_groups(machines, plan::groups_in(members.layout()));
  const plan::Plan plan = plan::leaders_only(members);
  const auto id = [&](int machine) {
    return machine == cluster::kCoordinator || ids.empty() ? static_cast<schedule::StageId>(machine)
                                                           : ids[machine];
  };
  schedule::Topology topology{.layers = problem.model.layers,
                              .needs_snapshots = problem.model.needs_snapshots};
  std::vector<int> firsts;
  std::vector<int> lasts;
  for (int i = 0; i < std::ssize(plan.nodes); ++i) {
    const plan::Node& node = plan.nodes[i];
    if (node.layers.empty()) continue;
    const auto blocks = static_cast<int>(std::min<std::int64_t>(node.kv_blocks, 1 << 26));
    auto seconds = std::bind_front(&StageCosts::seconds, StageCosts(problem, i, node.layers));
    topology.stages.push_back(
        {id(i), node.layers, blocks, std::move(seconds), limits_of(problem, i, node.layers), node.sequences});
    if (node.layers.begin == 0) firsts.push_back(i);
    if (node.layers.end == topology.layers) lasts.push_back(i);
  }
  for (const plan::Edge& planned : plan.edges) {
    const schedule::Edge edge = make_edge(problem, planned.from, planned.to, cut_of(plan.nodes, planned));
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

}  // namespace millrace::sim
