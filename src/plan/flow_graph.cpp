#include "plan/flow_graph.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "plan/max_flow.h"

namespace millrace::plan {
namespace {

using cluster::kCoordinator;

constexpr double kUnitsPerToken = 1e6;
constexpr double kMostTokensPerSecond = 1e9;  // Keeps the sum over all machines within 64 bits.
constexpr int kSource = 0;
constexpr int kSink = 1;

MaxFlow::Amount units(double tokens_per_s) {
  return std::llround(std::min(tokens_per_s, kMostTokensPerSecond) * kUnitsPerToken);
}

// Arc i is machine i, and arc machines + e is edge e.
MaxFlow network_of(const FlowGraph& graph) {
  const int machines = static_cast<int>(graph.nodes.size());
  MaxFlow network(2 * machines + 2);
  for (int i = 0; i < machines; ++i)
    network.add_arc(2 * i + 2, 2 * i + 3, units(graph.nodes[i].capacity_tokens_per_s));
  for (const Edge& edge : graph.edges) {
    network.add_arc(edge.from == kCoordinator ? kSource : 2 * edge.from + 3,
                    edge.to == kCoordinator ? kSink : 2 * edge.to + 2, units(edge.capacity_tokens_per_s));
  }
  return network;
}

// Sends `portion` along the route whose arcs are least loaded. False if no route has that much room.
bool pour(const FlowGraph& graph, MaxFlow& network, MaxFlow::Amount portion) {
  constexpr double kBlocked = std::numeric_limits<double>::infinity();
  const int machines = static_cast<int>(graph.nodes.size());
  const auto strain = [&](int arc) {
    if (network.room(arc) < portion) return kBlocked;
    const double load =
        static_cast<double>(network.flow(arc) + portion) / (network.flow(arc) + network.room(arc));
    return load * load;
  };
  // Indexed by machine + 1, so that slot 0 is the sink.
  std::vector<double> distance(machines + 1, kBlocked);
  std::vector<int> arrival(machines + 1, -1);
  for (int e = 0; e < std::ssize(graph.edges); ++e) {
    const Edge& edge = graph.edges[e];
    const double before = edge.from == kCoordinator ? 0 : distance[edge.from + 1] + strain(edge.from);
    const double through = before + strain(machines + e);
    if (through >= distance[edge.to + 1]) continue;
    distance[edge.to + 1] = through;
    arrival[edge.to + 1] = e;
  }
  if (arrival[0] < 0) return false;
  for (int at = kCoordinator;;) {
    network.push(machines + arrival[at + 1], portion);
    at = graph.edges[arrival[at + 1]].from;
    if (at == kCoordinator) return true;
    network.push(at, portion);
  }
}

}  // namespace

FlowGraph::FlowGraph(const Costs& costs, const Layout& layout, bool overlap) : nodes(layout.size()) {
  const auto connect = [&](int from, int to) {
    const double capacity = costs.link_capacity(from, to, from == kCoordinator ? 0 : layout[from].layers.end);
    if (capacity > 0) edges.push_back({.from = from, .to = to, .capacity_tokens_per_s = capacity});
  };
  std::vector<int> used;
  for (int i = 0; i < std::ssize(layout); ++i) {
    if (layout[i].layers.empty()) continue;
    nodes[i].layers = layout[i].layers;
    nodes[i].pipeline = layout[i].pipeline;
    nodes[i].capacity_tokens_per_s = costs.stage(i, layout[i].layers).capacity;
    used.push_back(i);
    if (layout[i].layers.begin == 0) connect(kCoordinator, i);
  }
  std::ranges::stable_sort(used, {}, [&](int i) { return layout[i].layers.end; });
  for (const int from : used) {
    const int boundary = layout[from].layers.end;
    if (boundary == costs.layers()) connect(from, kCoordinator);
    for (const int to : used) {
      if (overlap ? layout[to].layers.contains(boundary) : layout[to].layers.begin == boundary)
        connect(from, to);
    }
  }
}

double FlowGraph::max_flow() const { return network_of(*this).solve(kSource, kSink) / kUnitsPerToken; }

double FlowGraph::solve() {
  MaxFlow network = network_of(*this);
  const MaxFlow::Amount total = MaxFlow(network).solve(kSource, kSink);
  const auto portions = std::clamp<MaxFlow::Amount>(5'000'000 / (std::ssize(edges) + 1), 16, 512);
  bool room_left = total >= portions;
  for (int i = 0; i < portions && room_left; ++i) room_left = pour(*this, network, total / portions);
  network.solve(kSource, kSink);
  int arc = 0;
  const auto record = [&](auto& part) {
    part.flow_tokens_per_s = network.flow(arc) / kUnitsPerToken;
    part.in_min_cut = network.in_min_cut(arc++);
  };
  std::ranges::for_each(nodes, record);
  std::ranges::for_each(edges, record);
  return total / kUnitsPerToken;
}

double area_bound(const Costs& costs) {
  const auto possible = [&](double flow) {
    double area = 0;
    for (int i = 0; i < costs.machines(); ++i) {
      double best = 0;
      for (int k = 1; k <= costs.max_layers(i); ++k)
        best = std::max(best, k * std::min(costs.best_capacity(i, k), flow));
      area += best;
    }
    return area >= costs.layers() * flow * (1 - 1e-12);
  };
  double low = 0;
  double high = kMostTokensPerSecond * costs.machines();
  for (int i = 0; i < 70; ++i) {
    const double middle = (low + high) / 2;
    (possible(middle) ? low : high) = middle;
  }
  return low;
}

}  // namespace millrace::plan
