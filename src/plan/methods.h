#pragma once

#include <vector>

#include "plan/costs.h"
#include "plan/plan.h"

// The methods that propose layouts. A proposed layout may have holes, and the caller scores it.
namespace millrace::plan {

// Beam search and annealing over an order of machines and a layer count for each, for the most flow.
Layout search_flow(const Costs& costs, const Options& options);

// Anneals over pipelines, stages and replicas, for throughput or latency. Returns distinct layouts, best
// first.
std::vector<Layout> search_pipelines(const Costs& costs, const Options& options);

struct MilpResult {
  Layout layout;
  bool proven = false;  // No layout has more flow.
};
// Helix's mixed-integer program.
MilpResult solve_milp(const Costs& costs, const Options& options);

// The heuristic that options.method names.
Layout baseline_layout(const Costs& costs, const Options& options);

}  // namespace millrace::plan
