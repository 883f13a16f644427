#include <algorithm>

#include "plan/estimate.h"
#include "plan/flow_graph.h"
#include "plan/stages.h"

namespace millrace::plan {
namespace {

// Serves nothing unless the stages follow each other without gap or overlap, and are fully linked.
Routes staged_routes(const Costs& costs, const Layout& layout, const std::vector<int>& machines) {
  const std::vector<Replicas> stages = stages_of(layout, machines);
  int next_layer = 0;
  for (const Replicas& stage : stages) {
    if (layout[stage.machines[0]].layers.begin != next_layer) return {};
    next_layer += stage.layers;
  }
  if (next_layer != costs.layers()) return {};
  StagedEstimator estimator(costs);
  Routes routes{estimator.estimate(stages), estimator.parts(), {}, estimator.wires()};
  if (routes.wires.missing > 0) return {};
  for (const Part& from : routes.parts) {
    const LayerRange range = layout[from.machine].layers;
    if (range.begin == 0) routes.edges.push_back({.to = from.machine, .route_share = from.share});
    if (range.end == costs.layers())
      routes.edges.push_back({.from = from.machine, .route_share = from.share});
    for (const Part& to : routes.parts) {
      if (layout[to.machine].layers.begin != range.end) continue;
      routes.edges.push_back({.from = from.machine, .to = to.machine, .route_share = from.share * to.share});
    }
  }
  return routes;
}

Routes routes_along_flow(const Costs& costs, FlowGraph& graph) {
  const double flow = graph.solve();
  if (flow <= 0) return {};
  Routes routes;
  for (int i = 0; i < costs.machines(); ++i) {
    const Node& node = graph.nodes[i];
    if (node.flow_tokens_per_s > 0)
      routes.parts.push_back({i, &costs.stage(i, node.layers), node.flow_tokens_per_s / flow});
  }
  for (const Edge& edge : graph.edges) {
    if (edge.flow_tokens_per_s <= 0) continue;
    routes.edges.push_back({.from = edge.from, .to = edge.to, .route_share = edge.flow_tokens_per_s / flow});
    routes.wires.add(costs, edge.from, edge.to, cut_of(graph.nodes, edge), routes.edges.back().route_share);
  }
  routes.service = serve(routes.parts, routes.wires);
  return routes;
}

// The tokens a second that a machine can take at the pace and round trip of `service`.
double capacity_at(const Costs& costs, const StageCost& cost, const Service& service) {
  double batch = 0;
  double step = cost.max_batch;
  for (int i = 0; i < 20; ++i) {
    step /= 2;
    if (cost.seconds(batch + step) <= service.pace_s) batch += step;
  }
  return costs.tokens_per_decode() *
         std::min(batch / service.pace_s, cost.kv_requests / service.round_trip_s);
}

// Routes a pipeline whose shape staged_routes() cannot handle. Shares come from a max flow, whose capacities
// are refined by the last estimate.
Routes general_routes(const Costs& costs, const Layout& layout, const std::vector<int>& machines,
                      bool overlap) {
  Layout own(layout.size());
  for (const int i : machines) {
    if (costs.stage(i, layout[i].layers).kv_requests > 0) own[i] = layout[i];
  }
  FlowGraph graph(costs, own, overlap);
  Routes best;
  for (int pass = 0; pass < 3; ++pass) {
    Routes routes = routes_along_flow(costs, graph);
    if (routes.service.decode_tokens_per_s <= best.service.decode_tokens_per_s) break;
    best = std::move(routes);
    for (const int i : machines) {
      if (own[i].layers.empty()) continue;
      graph.nodes[i].capacity_tokens_per_s = capacity_at(costs, costs.stage(i, own[i].layers), best.service);
    }
  }
  return best;
}

// Groups of machines that share no boundary between layers, and so never pass each other a request whole.
std::vector<std::vector<int>> separate_chains(const Layout& layout, std::vector<int> machines) {
  std::vector<std::vector<int>> chains;
  while (!machines.empty()) {
    std::vector<int>& chain = chains.emplace_back(1, machines.back());
    machines.pop_back();
    for (std::size_t i = 0; i < chain.size(); ++i) {
      const LayerRange range = layout[chain[i]].layers;
      const auto apart = [&](int other) {
        return layout[other].layers.begin != range.end && layout[other].layers.end != range.begin;
      };
      const auto joined = std::stable_partition(machines.begin(), machines.end(), apart);
      chain.insert(chain.end(), joined, machines.end());
      machines.erase(joined, machines.end());
    }
  }
  return chains;
}

}  // namespace

std::vector<Routes> estimate_routes(const Costs& costs, const Layout& layout) {
  const auto rate = [](const Routes& routes) { return routes.service.decode_tokens_per_s; };
  std::vector<Routes> all;
  for (const std::vector<int>& pipeline : pipelines_of(layout)) {
    std::vector<Routes> chains;
    double total = 0;
    std::size_t served = 0;
    for (const std::vector<int>& chain : separate_chains(layout, pipeline)) {
      Routes routes = staged_routes(costs, layout, chain);
      if (rate(routes) == 0) routes = general_routes(costs, layout, chain, false);
      total += rate(routes);
      served += routes.parts.size();
      if (rate(routes) > 0) chains.push_back(std::move(routes));
    }
    if (served < pipeline.size()) {
      Routes overlapping = general_routes(costs, layout, pipeline, true);
      if (rate(overlapping) > total) chains = {std::move(overlapping)};
    }
    all.insert(all.end(), chains.begin(), chains.end());
  }
  return all;
}

}  // namespace millrace::plan
