#include "plan/score.h"

#include <algorithm>
#include <format>
#include <map>

#include "base/text.h"
#include "base/units.h"
#include "plan/estimate.h"
#include "plan/fit.h"
#include "plan/flow_graph.h"
#include "plan/stages.h"

namespace millrace::plan {
namespace {

using cluster::kCoordinator;

std::string machine_text(const Costs& costs, int index) {
  const cluster::Machine& machine = costs.problem().cluster.machine(index);
  const bool says_type = machine.type.empty() || lower(machine.name).starts_with(lower(machine.type));
  return says_type ? machine.name : std::format("{} ({})", machine.name, machine.type);
}

std::string link_text(const Costs& costs, int from, int to) {
  const cluster::Cluster& cluster = costs.problem().cluster;
  return std::format("the link from {} to {}", cluster.name(from), cluster.name(to));
}

std::optional<NoFit> find_overload(const Costs& costs, int machine, LayerRange range) {
  const Problem& problem = costs.problem();
  const std::string holding = std::format("machine {} cannot hold layers [{}, {}]",
                                          machine_text(costs, machine), range.begin, range.end);
  if (range.begin < 0 || range.end > costs.layers()) {
    return NoFit{.message = std::format("{}: the model has {}", holding, costs.layers())};
  }
  if (costs.stage(machine, range).capacity > 0) return std::nullopt;
  for (const int cut : {range.begin, range.end}) {
    if (problem.model.may_cut(cut)) continue;
    return NoFit{.message = std::format("{}: the model cannot be cut before layer {}, because {}", holding,
                                        cut, problem.model.why_no_cut(cut))};
  }
  if (const int limit = layer_limit(problem, machine); range.size() > limit) {
    return NoFit{.short_layers = range.size() - limit,
                 .message = std::format("{}: its max layers is {}", holding, limit)};
  }
  const std::uint64_t memory = problem.cluster.machine(machine).memory_bytes;
  const std::uint64_t needed = bytes_needed(problem, range, problem.cluster.machine(machine));
  if (limited_by_memory(problem, machine) && needed > memory) {
    return NoFit{.short_bytes = needed - memory,
                 .message = std::format("{} and KV for a context of {} tokens: short by {}", holding,
                                        problem.context_tokens, format_bytes(needed - memory))};
  }
  return NoFit{.message = std::format("{}: no capacity is known for {} layers on it", holding, range.size())};
}

std::string min_cut_text(const Costs& costs, const Plan& plan) {
  constexpr std::size_t kMostNamed = 4;
  std::vector<std::string> parts;
  for (int i = 0; i < costs.machines(); ++i) {
    if (plan.nodes[i].in_min_cut) parts.push_back("compute on " + machine_text(costs, i));
  }
  for (const Edge& edge : plan.edges) {
    if (edge.in_min_cut) parts.push_back(link_text(costs, edge.from, edge.to));
  }
  const std::size_t count = parts.size();
  parts.resize(std::min(count, kMostNamed));
  return join(parts, ", ") + (count > kMostNamed ? std::format(" and {} more", count - kMostNamed) : "");
}

std::string throughput_limit_text(const Costs& costs, const Routes& routes) {
  const Service& service = routes.service;
  std::string pace = service.slowest == kCoordinator
                         ? link_text(costs, routes.wires.busiest_from, routes.wires.busiest_to)
                         : "compute on " + machine_text(costs, service.slowest);
  if (!service.kv_bound) return pace;
  const Part& fullest = *std::ranges::find(routes.parts, service.fullest, &Part::machine);
  const bool at_limit = fullest.cost->kv_requests == kMaxStageSequences;
  return std::format("{} on {} admits {:.0f} requests at once, and {} sets their pace",
                     at_limit ? "a worker's limit on requests" : "KV room",
                     machine_text(costs, service.fullest), service.kv_requests, pace);
}

double single_stream_s(const Routes& routes) {
  double seconds = routes.wires.latency_s + routes.wires.one_token_s;
  for (const Part& part : routes.parts) seconds += part.share * part.cost->single_decode_s;
  return seconds;
}

std::string latency_limit_text(const Costs& costs, const Routes& routes) {
  const Part slowest =
      std::ranges::max(routes.parts, {}, [](const Part& part) { return part.cost->single_decode_s; });
  const bool network = routes.wires.latency_s > slowest.cost->single_decode_s;
  return std::format("{} takes {} of each token's {}",
                     network ? "network latency" : "compute on " + machine_text(costs, slowest.machine),
                     format_seconds(network ? routes.wires.latency_s : slowest.cost->single_decode_s),
                     format_seconds(single_stream_s(routes)));
}

std::string reason_left_out(const Costs& costs, int machine, Objective objective) {
  const Problem& problem = costs.problem();
  if (layer_limit(problem, machine) == 0) return "its max layers or capacities allow it no layer";
  if (costs.max_layers(machine) == 0) {
    return std::format("its {} cannot hold one layer and KV for a context of {} tokens",
                       format_bytes(problem.cluster.machine(machine).memory_bytes), problem.context_tokens);
  }
  if (objective == Objective::kLatency) return "one stream is faster without it";
  if (objective == Objective::kFlow) return "no place was found where it adds to the flow";
  return "no place was found where its memory and compute gain more than its time and links cost";
}

void add_routes(const Costs& costs, const std::vector<Routes>& pipelines, Objective objective, Plan& plan) {
  Prediction prediction;
  for (const Routes& routes : pipelines) {
    prediction.decode_tokens_per_s += routes.service.decode_tokens_per_s;
    prediction.concurrent_requests += routes.service.decode_tokens_per_s * routes.service.round_trip_s;
    prediction.single_stream_tokens_per_s =
        std::max(prediction.single_stream_tokens_per_s, 1 / single_stream_s(routes));
  }
  prediction.token_gap_s = prediction.concurrent_requests / prediction.decode_tokens_per_s;
  std::map<std::pair<int, int>, std::size_t> known;
  for (const Edge& edge : plan.edges) known.emplace(std::pair(edge.from, edge.to), known.size());
  for (const Routes& routes : pipelines) {
    const double share = routes.service.decode_tokens_per_s / prediction.decode_tokens_per_s;
    for (const Part& part : routes.parts) plan.nodes[part.machine].route_share = share * part.share;
    for (const Edge& edge : routes.edges) {
      const auto [entry, added] = known.emplace(std::pair(edge.from, edge.to), plan.edges.size());
      if (added)
        plan.edges.push_back(
            {edge.from, edge.to, costs.link_capacity(edge.from, edge.to, cut_of(plan.nodes, edge))});
      plan.edges[entry->second].route_share = share * edge.route_share;
    }
  }
  for (int i = 0; i < costs.machines(); ++i) {
    const auto& price = costs.problem().cluster.machine(i).price_per_hour;
    if (!price || plan.nodes[i].layers.empty()) continue;
    prediction.price_per_million_tokens = prediction.price_per_million_tokens.value_or(0) +
                                          *price / 3600 * 1e6 / prediction.decode_tokens_per_s;
  }
  plan.predicted = prediction;
  const Routes& largest = *std::ranges::max_element(
      pipelines, {}, [](const Routes& routes) { return routes.service.decode_tokens_per_s; });
  if (objective == Objective::kLatency) plan.bottleneck = latency_limit_text(costs, largest);
  if (objective == Objective::kThroughput) {
    plan.bottleneck =
        (pipelines.size() > 1 ? "in the largest pipeline, " : "") + throughput_limit_text(costs, largest);
  }
}

}  // namespace

Outcome score(const Costs& costs, const Layout& layout, Objective objective, double flow_bound) {
  bool costs_known = true;
  for (int i = 0; i < costs.machines(); ++i) {
    if (layout[i].layers.empty()) continue;
    if (auto overload = find_overload(costs, i, layout[i].layers)) return *overload;
    costs_known = costs_known && costs.stage(i, layout[i].layers).kv_requests > 0;
  }
  if (const auto hole = find_hole(layout, costs.layers())) {
    return NoFit{.short_layers = hole->size(),
                 .message = std::format("no machine holds layers [{}, {}]", hole->begin, hole->end)};
  }
  // Overlapping links are left out where they add nothing, since they make a machine hold layers that it
  // skips.
  FlowGraph graph(costs, layout, false);
  if (FlowGraph overlapping(costs, layout, true); !meets(graph.max_flow(), overlapping.max_flow()))
    graph = std::move(overlapping);
  Plan plan{.flow_tokens_per_s = graph.solve()};
  if (plan.flow_tokens_per_s <= 0) {
    return NoFit{.message = "no chain of links leads from the coordinator through every layer and back"};
  }
  plan.nodes = std::move(graph.nodes);
  plan.edges = std::move(graph.edges);
  plan.flow_bound_tokens_per_s = std::max(flow_bound, plan.flow_tokens_per_s);
  plan.optimal = meets(plan.flow_tokens_per_s, flow_bound);
  plan.bottleneck = plan.min_cut = min_cut_text(costs, plan);
  for (int i = 0; i < costs.machines(); ++i) {
    Node& node = plan.nodes[i];
    const Holding holding = holding_of(costs.problem(), i, node.layers);
    node.kv_blocks = holding.kv_blocks;
    node.sequences = holding.sequences;
    node.host_expert_layers = holding.host_expert_layers;
    node.expert_cache_bytes = holding.expert_cache_bytes;
    node.host_bytes = holding.host_bytes;
    node.added_bytes = holding.added_bytes;
    node.weight_bytes = costs.problem().model.weight_bytes(node.layers);
    if (node.layers.empty()) node.left_out = reason_left_out(costs, i, objective);
  }
  if (const auto pipelines = costs_known ? estimate_routes(costs, layout) : std::vector<Routes>{};
      !pipelines.empty()) {
    add_routes(costs, pipelines, objective, plan);
  } else {
    for (Node& node : plan.nodes) node.route_share = node.flow_tokens_per_s / plan.flow_tokens_per_s;
    for (Edge& edge : plan.edges) edge.route_share = edge.flow_tokens_per_s / plan.flow_tokens_per_s;
  }
  plan.partial_overlap = std::ranges::any_of(plan.edges, [&](const Edge& edge) {
    return edge.route_share > 0 && edge.from != kCoordinator && edge.to != kCoordinator &&
           layout[edge.from].layers.end != layout[edge.to].layers.begin;
  });
  return plan;
}

}  // namespace millrace::plan
