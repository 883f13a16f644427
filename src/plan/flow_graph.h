#pragma once

#include <vector>

#include "plan/costs.h"
#include "plan/plan.h"

namespace millrace::plan {

// Helix's view of a layout: each machine is an arc with its throughput as capacity, each link that continues
// the model is an arc with its bandwidth, and the coordinator is both source and sink.
struct FlowGraph {
  // A link from i to j is usable if j starts where i ends or, with `overlap`, holds the layer at which i
  // ends.
  FlowGraph(const Costs& costs, const Layout& layout, bool overlap);

  [[nodiscard]] double max_flow() const;
  // Returns the max flow, and fills in the flows and the min cut of `nodes` and `edges`. Among the many
  // maximum flows, it finds one that loads equal choices evenly.
  double solve();

  std::vector<Node> nodes;
  std::vector<Edge> edges;  // Every edge into a machine comes before every edge out of it.
};

// Returns a flow that no layout can exceed. A flow F must pass each of L layers, and a machine with k layers
// carries at most min(T(k), F) of it, so F is possible only if the sum over machines of max_k k * min(T(k),
// F) reaches L * F.
double area_bound(const Costs& costs);

// Whether `flow` equals `bound`, apart from rounding.
inline bool meets(double flow, double bound) { return flow >= bound * (1 - 1e-7) - 1e-4; }

}  // namespace millrace::plan
