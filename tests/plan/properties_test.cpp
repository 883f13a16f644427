#include <gtest/gtest.h>
#include <interfaces/highs_c_api.h>

#include <algorithm>

#include "base/random.h"
#include "plan/flow_graph.h"
#include "problems.h"

namespace millrace::plan {
namespace {

using cluster::kCoordinator;

// Unequal machines on unequal links, a few of which are missing. The first n machines are the same for any
// size.
Problem random_problem(std::uint64_t seed, int machines, int layers) {
  std::vector<cluster::Machine> list;
  for (int i = 0; i < machines; ++i) {
    Random random(mix(seed) + i);
    const double slowness = 0.5 + 3 * random.uniform();
    const std::uint64_t memory_bytes = 3'200'000 + random.below(layers * 1'300'000ULL);
    list.push_back(
        processor(std::to_string(i), slowness, memory_bytes, static_cast<double>(random.below(3))));
  }
  Problem problem = small_problem(list, layers);
  for (int from = kCoordinator; from < machines; ++from) {
    for (int to = kCoordinator; to < machines; ++to) {
      Random random(mix(seed) + 1000 * (from + 2) + to);
      const double bytes_per_s = random.below(8) == 0 ? 0 : 1e5 + 2e6 * random.uniform();
      if (from != to) problem.cluster.set_link(from, to, {bytes_per_s, 2e-3 * random.uniform()});
    }
  }
  return problem;
}

// The flow of a layout as a linear program, built without the flow graph.
double flow_by_lp(const Costs& costs, const Layout& layout) {
  void* highs = Highs_create();
  Highs_setBoolOptionValue(highs, "output_flag", 0);
  Highs_setIntOptionValue(highs, "threads", 1);
  for (int i = 0; i < costs.machines(); ++i) {
    Highs_addRow(highs, 0, 0, 0, nullptr, nullptr);
    Highs_addRow(highs, 0, costs.stage(i, layout[i].layers).capacity, 0, nullptr, nullptr);
  }
  for (int from = kCoordinator; from < costs.machines(); ++from) {
    const int reached = from == kCoordinator ? 0 : layout[from].layers.end;
    for (int to = kCoordinator; to < costs.machines(); ++to) {
      if (to == kCoordinator ? reached != costs.layers() : !layout[to].layers.contains(reached)) continue;
      std::vector<HighsInt> rows;
      std::vector<double> factors;
      if (to != kCoordinator) {
        rows = {2 * to, 2 * to + 1};
        factors = {1, 1};
      }
      if (from != kCoordinator) {
        rows.push_back(2 * from);
        factors.push_back(-1);
      }
      Highs_addCol(highs, from == kCoordinator ? -1 : 0, 0, costs.link_capacity(from, to),
                   static_cast<HighsInt>(rows.size()), rows.data(), factors.data());
    }
  }
  Highs_run(highs);
  const double flow = -Highs_getObjectiveValue(highs);
  Highs_destroy(highs);
  return flow;
}

// The most that `measure` gives for any layout.
template <typename Measure>
double brute_force(const Costs& costs, Layout& layout, const Measure& measure, int machine = 0) {
  if (machine == costs.machines()) return measure(layout);
  layout[machine] = {};
  double best = brute_force(costs, layout, measure, machine + 1);
  for (int begin = 0; begin < costs.layers(); ++begin) {
    for (int end = begin + 1; end <= costs.layers() && costs.stage(machine, {begin, end}).capacity > 0;
         ++end) {
      layout[machine].layers = {begin, end};
      best = std::max(best, brute_force(costs, layout, measure, machine + 1));
    }
  }
  return best;
}

double value_of(const Outcome& outcome, Objective objective) {
  const Plan* plan = std::get_if<Plan>(&outcome);
  if (plan == nullptr) return 0;
  if (objective == Objective::kFlow) return plan->flow_tokens_per_s;
  return objective == Objective::kLatency ? plan->predicted->single_stream_tokens_per_s
                                          : plan->predicted->decode_tokens_per_s;
}

TEST(Properties, MaxFlowEqualsTheLinearProgramAndTheMinCut) {
  int flowing = 0;
  for (int seed = 0; seed < 300; ++seed) {
    const Problem problem = random_problem(seed, 14, 6);
    const Costs costs(problem);
    Random random(seed);
    Layout layout(costs.machines());
    for (Placement& placement : layout) {
      const int begin = static_cast<int>(random.below(6));
      placement.layers = {begin, std::min(6, begin + 1 + static_cast<int>(random.below(3)))};
    }
    FlowGraph graph(costs, layout, true);
    const double flow = graph.solve();
    flowing += flow > 0 ? 1 : 0;
    EXPECT_NEAR(flow, flow_by_lp(costs, layout), 1e-4) << seed;
    EXPECT_LE(flow, area_bound(costs) + 1e-4) << seed;
    double cut = 0;
    std::vector<double> in(costs.machines() + 1);
    std::vector<double> out(costs.machines() + 1);
    for (const Edge& edge : graph.edges) {
      cut += edge.in_min_cut ? edge.capacity_tokens_per_s : 0;
      in[edge.to + 1] += edge.flow_tokens_per_s;
      out[edge.from + 1] += edge.flow_tokens_per_s;
      EXPECT_LE(edge.flow_tokens_per_s, edge.capacity_tokens_per_s + 1e-5) << seed;
    }
    for (int i = 0; i < costs.machines(); ++i) {
      cut += graph.nodes[i].in_min_cut ? graph.nodes[i].capacity_tokens_per_s : 0;
      EXPECT_NEAR(in[i + 1], graph.nodes[i].flow_tokens_per_s, 1e-6) << seed;
      EXPECT_NEAR(out[i + 1], graph.nodes[i].flow_tokens_per_s, 1e-6) << seed;
    }
    EXPECT_NEAR(out[0], flow, 1e-6) << seed;
    EXPECT_NEAR(cut, flow, 1e-4) << seed;
  }
  EXPECT_GT(flowing, 150);
}

TEST(Properties, SearchAndMilpEqualBruteForce) {
  int flowing = 0;
  for (int seed = 0; seed < 40; ++seed) {
    const Problem problem = random_problem(seed, 4, 4);
    const Costs costs(problem);
    Layout layout(costs.machines());
    const double best =
        brute_force(costs, layout, [&](const Layout& one) { return FlowGraph(costs, one, true).max_flow(); });
    flowing += best > 0 ? 1 : 0;
    EXPECT_LE(best, area_bound(costs) + 1e-4) << seed;
    Options options{.objective = Objective::kFlow, .time_limit_s = 100, .warm_start = false};
    EXPECT_NEAR(value_of(make_plan(problem, options), Objective::kFlow), best, 1e-4) << seed;
    options.method = Method::kMilp;
    const Outcome solved = make_plan(problem, options);
    EXPECT_NEAR(value_of(solved, Objective::kFlow), best, 1e-5 * best) << seed;
    EXPECT_TRUE(best == 0 || std::get<Plan>(solved).optimal) << seed;
  }
  EXPECT_GT(flowing, 30);
}

TEST(Properties, TheLatencySearchEqualsBruteForce) {
  for (int seed = 0; seed < 20; ++seed) {
    const Problem problem = random_problem(seed, 3, 5);
    const Costs costs(problem);
    Layout layout(costs.machines());
    const double best = brute_force(costs, layout, [&](const Layout& one) {
      return value_of(score_layout(problem, one), Objective::kLatency);
    });
    const Options options{.objective = Objective::kLatency, .time_limit_s = 100};
    EXPECT_NEAR(value_of(make_plan(problem, options), Objective::kLatency), best, 1e-6 * best) << seed;
  }
}

TEST(Properties, AddingAMachineNeverWorsensTheObjective) {
  for (const Objective objective : {Objective::kFlow, Objective::kThroughput, Objective::kLatency}) {
    for (int seed = 0; seed < 12; ++seed) {
      Options afresh{.objective = objective, .time_limit_s = 100};
      Options kept = afresh;
      double afresh_before = 0;
      double kept_before = 0;
      for (int machines = 2; machines <= 5; ++machines) {
        const Problem problem = random_problem(seed, machines, 6);
        const double value = value_of(make_plan(problem, afresh), objective);
        EXPECT_GE(value, afresh_before * (1 - 1e-6))
            << seed << " " << machines << " " << static_cast<int>(objective);
        afresh_before = value;
        const Outcome outcome = make_plan(problem, kept);
        EXPECT_GE(value_of(outcome, objective), kept_before * (1 - 1e-6)) << seed << " " << machines;
        kept_before = value_of(outcome, objective);
        if (const Plan* plan = std::get_if<Plan>(&outcome)) kept.current = plan->layout();
      }
      EXPECT_GT(afresh_before, 0) << seed;
    }
  }
}

TEST(Properties, EveryPlanFitsInMemoryAndRoutesEveryRequest) {
  for (int seed = 0; seed < 30; ++seed) {
    const Problem problem = random_problem(seed, 6, 12);
    const Outcome outcome = make_plan(problem, {.time_limit_s = 0.05});
    ASSERT_TRUE(std::holds_alternative<Plan>(outcome)) << seed;
    const Plan& plan = std::get<Plan>(outcome);
    std::vector<double> runs(problem.model.layers);
    for (const Edge& edge : plan.edges) {
      if (edge.to == kCoordinator) continue;
      const int begin = edge.from == kCoordinator ? 0 : plan.nodes[edge.from].layers.end;
      for (int layer = begin; layer < plan.nodes[edge.to].layers.end; ++layer)
        runs[layer] += edge.route_share;
    }
    for (const double share : runs) EXPECT_NEAR(share, 1, 1e-6) << seed;
    for (int i = 0; i < problem.cluster.size(); ++i) {
      const Node& node = plan.nodes[i];
      EXPECT_EQ(node.layers.empty(), !node.left_out.empty());
      if (node.layers.empty()) continue;
      const std::uint64_t kv_tokens = node.kv_blocks * kKvBlockTokens;
      EXPECT_GE(kv_tokens, problem.context_tokens);
      EXPECT_LE(node.weight_bytes + kv_tokens * node.layers.size() * kSmallLayer.size.kv_bytes,
                problem.cluster.machine(i).memory_bytes);
      EXPECT_GT(node.route_share, 0) << seed;
    }
  }
}

}  // namespace
}  // namespace millrace::plan
