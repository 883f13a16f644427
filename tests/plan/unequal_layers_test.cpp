#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "base/random.h"
#include "problems.h"

namespace millrace::plan {
namespace {

using cluster::LayerFootprint;

Problem problem_of(std::vector<cluster::Machine> machines, const std::vector<LayerFootprint>& layers) {
  Problem problem = small_problem(std::move(machines), 1);
  problem.model = with_ends(layers);
  return problem;
}

int first_cut(const Outcome& outcome) {
  for (const Node& node : std::get<Plan>(outcome).nodes) {
    if (node.layers.begin > 0) return node.layers.begin;
  }
  return 0;
}

const std::vector<cluster::Machine> kTwins{processor("a", 1, 1'000'000'000),
                                           processor("b", 1, 1'000'000'000)};

TEST(UnequalLayers, TheCutEvensOutTimeAndNotCounts) {
  std::vector layers(8, kSmallLayer);
  layers[0].size.work = layers[1].size.work = 3;
  EXPECT_EQ(first_cut(make_plan(problem_of(kTwins, layers), {.one_pipeline = true})), 2);
}

TEST(UnequalLayers, ASlowLinkCrossesTheNarrowestCut) {
  std::vector layers(8, kSmallLayer);
  layers[6].activation_bytes = 10;
  Problem problem = problem_of(kTwins, layers);
  problem.cluster = cluster::Cluster(kTwins, {1e4, 1e-4});
  EXPECT_EQ(first_cut(make_plan(problem, {.one_pipeline = true})), 6);
}

TEST(UnequalLayers, AForbiddenCutIsRefusedWithItsReason) {
  std::vector layers(8, kSmallLayer);
  layers[4].forbidden = "later layers read an earlier layer's KV";
  const Outcome outcome = score_layout(problem_of(kTwins, layers), {{{0, 4}}, {{4, 8}}});
  EXPECT_THAT(std::get<NoFit>(outcome).message,
              testing::HasSubstr("before layer 4, because later layers read"));
}

TEST(UnequalLayers, ExpertsGoToTheHostOnlyAsNeededAndCostTime) {
  std::vector layers(8, kSmallLayer);
  for (LayerFootprint& layer : layers) layer.size.expert_bytes = 900'000;
  const auto planned = [&](std::uint64_t memory_bytes, cluster::Host host) {
    Problem problem = problem_of({processor("gpu", 1, memory_bytes)}, layers);
    problem.model.arithmetic = {.expert_bytes = 900'000, .active_share = 0.1};
    problem.cluster.machine(0).host = host;
    return make_plan(problem, {});
  };
  EXPECT_TRUE(std::holds_alternative<NoFit>(planned(10'000'000, {})));
  EXPECT_TRUE(std::holds_alternative<NoFit>(planned(10'000'000, {2'000'000, 1e8})));
  const Plan roomy = std::get<Plan>(planned(20'000'000, {100'000'000, 1e11}));
  const Plan cramped = std::get<Plan>(planned(10'000'000, {100'000'000, 1e11}));
  EXPECT_EQ(roomy.nodes[0].host_expert_layers, 0);
  EXPECT_EQ(cramped.nodes[0].host_expert_layers, 5);
  EXPECT_NEAR(
      1 / cramped.predicted->single_stream_tokens_per_s - 1 / roomy.predicted->single_stream_tokens_per_s,
      5 * 900'000 * 0.1 / 1e11, 1e-12);
  EXPECT_EQ(cramped.nodes[0].expert_cache_bytes, 0U);

  // A host that is no faster than the bus keeps them all, and the same room on the GPU becomes a cache.
  const Plan cached = std::get<Plan>(planned(10'000'000, {100'000'000, 1e10}));
  EXPECT_EQ(cached.nodes[0].host_expert_layers, 8);
  EXPECT_EQ(cached.nodes[0].expert_cache_bytes, 3 * 900'000U);
  EXPECT_EQ(cached.nodes[0].kv_blocks, cramped.nodes[0].kv_blocks);
}

TEST(UnequalLayers, SnapshotsTakeTheHostsMemoryAsFarAsItGoes) {
  std::vector layers(8, kSmallLayer);
  for (LayerFootprint& layer : layers) {
    layer.size.state_bytes = 4'000'000;
    layer.size.snapshot_bytes = 2'000'000;
  }
  const auto holding = [&](std::uint64_t host_bytes) {
    Problem problem = problem_of({processor("gpu", 1, 1'000'000'000)}, layers);
    problem.cluster.machine(0).host.memory_bytes = host_bytes;
    return holding_of(problem, 0, {0, 8});
  };
  EXPECT_EQ(holding(0).host_bytes, 0U);
  EXPECT_GT(holding(10'000'000'000).sequences, holding(0).sequences * 3 / 2);
  EXPECT_EQ(holding(640'000'000).sequences, 2 + 40);
  EXPECT_EQ(holding(640'000'000).host_bytes, 640'000'000U);
}

// The best of every split of the layers between two machines, in either order; 0 if none fits.
double best_of_all(const Problem& problem) {
  double best = 0;
  for (int cut = 1; cut <= problem.model.layers; ++cut) {
    const Placement first{{0, cut}};
    const Placement second{{cut, problem.model.layers}};
    for (const Layout& layout : {Layout{first, second}, Layout{second, first}}) {
      const Outcome outcome = score_layout(problem, layout);
      if (const Plan* plan = std::get_if<Plan>(&outcome))
        best = std::max(best, plan->predicted->decode_tokens_per_s);
    }
  }
  return best;
}

TEST(UnequalLayers, EveryMethodKeepsToLegalCutsAndMemoryAndTheSearchFindsTheBest) {
  int planned = 0;
  for (int seed = 0; seed < 40; ++seed) {
    Random random(seed);
    std::vector layers(10, kSmallLayer);
    for (std::size_t i = 1; i < layers.size(); ++i) {
      layers[i].size = {.weight_bytes = 200'000 + random.below(2'000'000),
                        .kv_bytes = random.below(2) * 1000,
                        .state_bytes = random.below(2) * 20'000,
                        .work = 0.2 + 2 * random.uniform()};
      if (i + 1 < layers.size() && random.below(3) == 0) layers[i].forbidden = "a reason";
    }
    const Problem problem =
        problem_of({processor("a", 1 + random.uniform(), 4'000'000 + random.below(12'000'000)),
                    processor("b", 1, 4'000'000 + random.below(12'000'000))},
                   layers);
    const double best = best_of_all(problem);
    for (const Options& options :
         {Options{}, Options{.objective = Objective::kLatency}, Options{.objective = Objective::kFlow},
          Options{.method = Method::kMilp}}) {
      const Outcome outcome = make_plan(problem, options);
      const Plan* plan = std::get_if<Plan>(&outcome);
      ASSERT_EQ(plan != nullptr, best > 0) << seed;
      if (plan == nullptr) continue;
      ++planned;
      for (int i = 0; i < 2; ++i) {
        const Node& node = plan->nodes[i];
        EXPECT_TRUE(problem.model.may_cut(node.layers.begin) && problem.model.may_cut(node.layers.end))
            << seed;
        EXPECT_LE(node.weight_bytes + problem.model.cache_bytes(node.layers, node.kv_blocks, node.sequences),
                  problem.cluster.machine(i).memory_bytes);
      }
      if (options.method != Method::kAuto || options.objective != Objective::kThroughput) continue;
      EXPECT_GE(plan->predicted->decode_tokens_per_s, 0.999 * best) << seed;
    }
  }
  EXPECT_GT(planned, 60);
}

}  // namespace
}  // namespace millrace::plan
