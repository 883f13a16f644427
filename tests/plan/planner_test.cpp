#include <gtest/gtest.h>

#include "problems.h"

namespace millrace::plan {
namespace {

constexpr std::uint64_t kPlenty = 10'000'000'000;

Plan planned(const Problem& problem, const Options& options = {}) {
  return std::get<Plan>(make_plan(problem, options));
}
double rate(const Plan& plan) { return plan.predicted->decode_tokens_per_s; }

TEST(Planner, TheHeadCountsInASplitBetweenEqualMachines) {
  const Plan plan =
      planned(small_problem({processor("a", 1, kPlenty, 14), processor("b", 1, kPlenty, 14)}, 30),
              {.one_pipeline = true});
  const int first = plan.nodes[0].layers.begin == 0 ? 0 : 1;
  EXPECT_EQ(plan.nodes[first].layers, (LayerRange{0, 22}));
  EXPECT_EQ(plan.nodes[1 - first].layers, (LayerRange{22, 30}));
}

TEST(Planner, ASlowMachineAddsNearlyAllOfItsRate) {
  const auto fast = processor("fast", 1, kPlenty, 14);
  const auto slow = processor("slow", 3, kPlenty, 14);
  const double added = rate(planned(small_problem({fast}, 30))) + rate(planned(small_problem({slow}, 30)));
  EXPECT_GT(rate(planned(small_problem({fast, slow}, 30), {.one_pipeline = true})), 0.95 * added);
  EXPECT_GT(rate(planned(small_problem({fast, slow}, 30))), 0.95 * added);
}

TEST(Planner, TheHeadStaysOffASlowMachineWhenPromptsComeAndGo) {
  for (const int slow : {0, 1}) {
    std::vector machines = {processor("fast", 1, kPlenty, 10), processor("slow", 3, kPlenty, 10)};
    std::swap(machines[slow], machines[1]);
    Problem problem = small_problem(machines, 30);
    problem.workload = {.prompt_tokens = 64, .output_tokens = 64};
    EXPECT_EQ(planned(problem, {.one_pipeline = true}).nodes[slow].layers.begin, 0);
  }
}

TEST(Planner, OnePipelineUsesEvenAUselessMachineButNoEmptyStage) {
  const std::vector machines = {processor("a", 1, kPlenty), processor("b", 1000, kPlenty),
                                processor("c", 1, kPlenty)};
  EXPECT_EQ(planned(small_problem(machines, 8), {.one_pipeline = true}).nodes[1].layers.size(), 1);
  const Plan two_layers = planned(small_problem(machines, 2), {.one_pipeline = true});
  EXPECT_EQ(two_layers.nodes[0].layers.size(), 1);
  EXPECT_FALSE(two_layers.nodes[1].left_out.empty());
}

TEST(Planner, LatencyTakesOneMachineIfThatIsFastest) {
  const Plan plan = planned(small_problem({processor("slow", 2, kPlenty), processor("fast", 1, kPlenty)}, 10),
                            {.objective = Objective::kLatency});
  EXPECT_EQ(plan.nodes[1].layers, (LayerRange{0, 10}));
  EXPECT_EQ(plan.nodes[0].left_out, "one stream is faster without it");
  EXPECT_NEAR(plan.predicted->single_stream_tokens_per_s, 1 / (10e-3 + 2e-4), 0.01);
}

TEST(Planner, TheShortageIsExactlyWhatIsMissing) {
  Problem problem = small_problem({processor("a", 1, 7'000'000), processor("b", 1, 6'000'000)}, 10);
  const std::uint64_t missing = std::get<NoFit>(make_plan(problem, {})).short_bytes;
  // Six layers, their KV and an end on b, beside four on a.
  EXPECT_EQ(missing, 6 * 1'128'000 + 2'000'000 - 6'000'000);
  problem.cluster.machine(1).memory_bytes += missing - 1;
  EXPECT_EQ(std::get<NoFit>(make_plan(problem, {})).short_bytes, 1);
  problem.cluster.machine(1).memory_bytes += 1;
  EXPECT_EQ(planned(problem).nodes[1].layers.size(), 6);

  problem.cluster.machine(0).max_layers = 3;
  problem.cluster.machine(1).max_layers = 5;
  EXPECT_EQ(std::get<NoFit>(make_plan(problem, {})).short_layers, 2);
  EXPECT_GT(std::get<NoFit>(make_plan(small_problem({}, 10), {})).short_bytes, 0);
}

TEST(Planner, LayersStayPutUnlessMovingPays) {
  std::vector machines = {processor("a", 1, kPlenty), processor("b", 1.02, kPlenty),
                          processor("c", 1, kPlenty)};
  for (auto& machine : machines) machine.max_layers = 20;
  const Layout current = {{{20, 30}}, {{0, 10}}, {{10, 20}}};
  const Plan same = planned(small_problem(machines, 30), {.current = current});
  EXPECT_EQ(same.layout(), current);
  EXPECT_EQ(same.moved_bytes, 0);

  machines.pop_back();
  const Plan mended = planned(small_problem(machines, 30), {.current = {current[0], current[1]}});
  EXPECT_EQ(mended.layout(), (Layout{{{15, 30}}, {{0, 15}}}));
  EXPECT_EQ(mended.moved_bytes, 10'000'000);
}

TEST(Planner, ReplicasShareRequestsByTheirSpeed) {
  const Problem problem = small_problem(
      {processor("a", 1, kPlenty), processor("b", 3, kPlenty), processor("c", 0.1, kPlenty)}, 8);
  const Plan plan = std::get<Plan>(score_layout(problem, {{{0, 4}}, {{0, 4}}, {{4, 8}}}));
  EXPECT_NEAR(plan.nodes[0].route_share, 0.75, 0.03);
  EXPECT_NEAR(plan.nodes[1].route_share, 0.25, 0.03);
  EXPECT_EQ(plan.min_cut, "compute on a, compute on b");
}

TEST(Planner, ASlowLinkIsNamedAsTheBottleneck) {
  Problem problem = small_problem({processor("a", 1, kPlenty), processor("b", 1, kPlenty)}, 8);
  problem.cluster.set_link(0, 1, {5000, 0});
  const Plan plan = std::get<Plan>(score_layout(problem, {{{0, 4}}, {{4, 8}}}));
  EXPECT_DOUBLE_EQ(plan.flow_tokens_per_s, 5);
  EXPECT_NEAR(rate(plan), 5, 1e-6);
  EXPECT_EQ(plan.bottleneck, "the link from a to b");
  problem.cluster.set_link(0, 1, {});
  EXPECT_TRUE(std::holds_alternative<NoFit>(score_layout(problem, {{{0, 4}}, {{4, 8}}})));
}

}  // namespace
}  // namespace millrace::plan
