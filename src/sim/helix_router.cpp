#include "sim/helix_router.h"

#include <algorithm>
#include <cmath>

#include "cluster/helix_costs.h"
#include "plan/max_flow.h"
#include "plan/topology.h"

namespace millrace::sim {
namespace {

constexpr double kLeastFlowShare = 0.05;
constexpr double kTokenBytes = 2;
constexpr double kMeanOutputTokens = 240;

// The plan spreads its flow evenly over equal choices. Helix routes by whichever maximum flow its solver
// comes upon, which loads few links, and this function does as Helix does.
std::vector<plan::Edge> edges_with_plain_flow(const plan::Plan& plan) {
  constexpr double kUnitsPerToken = 1e3;
  const auto amount = [](double tokens_per_s) {
    return std::llround(std::min(tokens_per_s, 1e12) * kUnitsPerToken);
  };
  const auto inlet = [](int machine) { return 2 * machine + 2; };
  const auto outlet = [](int machine) { return 2 * machine + 3; };
  plan::MaxFlow graph(inlet(static_cast<int>(plan.nodes.size())));
  std::vector<plan::Edge> edges = plan.edges;
  for (const plan::Edge& edge : edges)
    graph.add_arc(outlet(edge.from), inlet(edge.to), amount(edge.capacity_tokens_per_s));
  for (int i = 0; i < std::ssize(plan.nodes); ++i)
    graph.add_arc(inlet(i), outlet(i), amount(plan.nodes[i].capacity_tokens_per_s));
  graph.solve(outlet(cluster::kCoordinator), inlet(cluster::kCoordinator));
  for (int i = 0; i < std::ssize(edges); ++i)
    edges[i].flow_tokens_per_s = static_cast<double>(graph.flow(i)) / kUnitsPerToken;
  return edges;
}

}  // namespace

HelixRouter::HelixRouter(const plan::Problem& problem, const plan::Plan& plan, const Options& options,
                         bool online)
    : policy_(options.policy),
      online_(online),
      layers_(problem.model.layers),
      random_(mix(options.seed) + 1),
      nodes_(plan.nodes.size()),
      links_(plan.nodes.size() + 1) {
  for (const schedule::Stage& stage : make_topology(problem, plan).stages) {
    const auto helix = cluster::HelixCosts::of(problem.cluster.machine(static_cast<int>(stage.id)));
    HelixNode& node = nodes_[stage.id];
    node.layers = stage.layers;
    node.host_expert_layers = plan.nodes[stage.id].host_expert_layers;
    node.limits = {stage.kv_blocks, 1, stage.limits.decodes};
    node.prompt_max_tokens = helix ? stage.limits.tokens : kMaxRequestTokens;
    if (helix) node.limits = helix->limits(stage.layers.size());
    node.kv_capacity = static_cast<double>(kKvBlockTokens) * stage.kv_blocks * stage.layers.size();
  }

  // A baseline may take any link, except into a machine from which nothing leads on.
  std::vector<plan::Edge> edges = edges_with_plain_flow(plan);
  const auto end_of = [&](int machine) {
    return machine == cluster::kCoordinator ? 0 : nodes_[machine].layers.end;
  };
  std::ranges::stable_sort(edges, std::greater(), [&](const plan::Edge& edge) { return end_of(edge.from); });
  for (const plan::Edge& edge : edges) {
    const bool ends = edge.to == cluster::kCoordinator;
    if (!ends && links_[edge.to + 1].empty()) continue;
    const int layers = ends ? 0 : end_of(edge.to) - end_of(edge.from);
    links_[edge.from + 1].push_back({edge.from, edge.to, layers, edge.flow_tokens_per_s});
  }
  set_rates(problem);
}

// Helix gives each link its flow's share of the network cards at its ends; the baselines share them equally.
void HelixRouter::set_rates(const plan::Problem& problem) {
  std::vector<double> out_flow(links_.size());
  std::vector<double> in_flow(links_.size());
  for (const auto& links : links_) {
    for (const HelixLink& link : links) {
      out_flow[link.from + 1] += link.flow;
      in_flow[link.to + 1] += link.flow;
    }
  }
  const auto card = [&](int machine) {
    return machine == cluster::kCoordinator
               ? INFINITY
               : problem.cluster.machine(machine).nic_bytes_per_s.value_or(INFINITY);
  };
  for (auto& links : links_) {
    for (HelixLink& link : links) {
      const cluster::Link& line = problem.cluster.link(link.from, link.to);
      const bool by_flow = policy_ == Policy::kHelix && link.flow > 0;
      const double rate =
          by_flow ? std::min({line.bytes_per_s, card(link.from) * link.flow / out_flow[link.from + 1],
                              card(link.to) * link.flow / in_flow[link.to + 1]})
                  : std::min(line.bytes_per_s, card(link.from) / static_cast<double>(links.size()));
      const bool inner = link.from != cluster::kCoordinator && link.to != cluster::kCoordinator;
      const double bytes =
          kTokenBytes +
          (inner ? static_cast<double>(problem.model.activation_bytes(nodes_[link.from].layers.end)) : 0);
      link.wire = {line.latency_s, bytes / rate};
    }
  }
}

double HelixRouter::expected_tokens(int prompt_tokens) const {
  return std::floor(prompt_tokens + kMeanOutputTokens * (online_ ? 0.6 : 1));
}

std::vector<HelixLink*> HelixRouter::reserve_route(int prompt_tokens) {
  const double tokens = expected_tokens(prompt_tokens);
  const double high_water = online_ ? 0.9 : 0.85;
  const auto has_room = [&](const HelixNode& node) {
    return prompt_tokens <= node.prompt_max_tokens &&
           node.kv_reserved + tokens * node.layers.size() <= high_water * node.kv_capacity;
  };
  const auto after = [&](const HelixLink* link) { return link->counter + prompt_tokens / link->flow; };

  std::vector<HelixLink*> route;
  do {
    std::vector<HelixLink>& links = links_[route.empty() ? 0 : route.back()->to + 1];
    double flow = 0;
    for (const HelixLink& link : links) flow += link.flow;
    HelixLink* best = nullptr;
    for (HelixLink& link : links) {
      if (link.flow <= 0 || link.flow < kLeastFlowShare * flow) continue;
      if (link.to != cluster::kCoordinator && !has_room(nodes_[link.to])) continue;
      if (!best || after(&link) < after(best)) best = &link;
    }
    if (!best) return {};
    route.push_back(best);
  } while (route.back()->to != cluster::kCoordinator);

  for (HelixLink* link : route) {
    link->counter = after(link);
    if (link->layers > 0) nodes_[link->to].kv_reserved += tokens * link->layers;
  }
  return route;
}

void HelixRouter::release_route(const std::vector<HelixLink*>& route, int prompt_tokens) {
  for (const HelixLink* link : route) {
    if (link->layers > 0) nodes_[link->to].kv_reserved -= expected_tokens(prompt_tokens) * link->layers;
  }
}

std::vector<double> HelixRouter::by_layer(double HelixNode::* entries) const {
  std::vector<double> tokens(layers_);
  for (const HelixNode& node : nodes_) {
    for (int layer = node.layers.begin; layer < node.layers.end; ++layer) {
      tokens[layer] += node.*entries / node.layers.size();
    }
  }
  return tokens;
}

double HelixRouter::worst_layer_share() const {
  const std::vector<double> reserved = by_layer(&HelixNode::kv_reserved);
  const std::vector<double> capacity = by_layer(&HelixNode::kv_capacity);
  double worst = 0;
  for (int layer = 0; layer < layers_; ++layer) worst = std::max(worst, reserved[layer] / capacity[layer]);
  return worst;
}

double HelixRouter::least_layer_tokens() const { return std::ranges::min(by_layer(&HelixNode::kv_capacity)); }

HelixLink* HelixRouter::choose_link(int machine, double now_s) {
  std::vector<HelixLink>& links = links_[machine + 1];
  if (policy_ == Policy::kSwarm) {
    HelixLink& best = *std::ranges::min_element(links, {}, &HelixLink::priority);
    best.priority += best.estimate_s;
    return &best;
  }
  // The choice is among the links that are free. If none is free, the link that will be free first wins.
  const auto rank = [&](const HelixLink& link) {
    const bool counts_queue = policy_ == Policy::kShortestQueue && link.layers > 0;
    return std::pair(std::max(now_s, link.wire.free_at_s), counts_queue ? nodes_[link.to].waiting : 0);
  };
  const auto best = rank(*std::ranges::min_element(links, {}, rank));
  std::vector<HelixLink*> equal;
  for (HelixLink& link : links) {
    if (rank(link) == best) equal.push_back(&link);
  }
  return equal[random_.below(equal.size())];
}

}  // namespace millrace::sim
