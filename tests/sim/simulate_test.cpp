#include "sim/simulate.h"

#include <gmock/gmock.h>

#include <unistd.h>

#include "base/error.h"
#include "base/random.h"
#include "plan/topology.h"
#include "sim/python_random.h"

namespace millrace::sim {
namespace {

using cluster::Slice;
using cluster::StageCosts;

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

// Like a small model on one core: reading a layer's weights takes as long as computing six tokens.
cluster::Profile core_profile() {
  return {.decode = cluster::Curve({{1, 0.7e-3}, {256, 26.2e-3}}),
          .prompt = cluster::Curve({{1, 0.7e-3}, {512, 42e-3}})};
}

struct Case {
  plan::Problem problem;
  plan::Plan plan;

  // Each stage has the given number of replicas, which share 12 layers evenly and are linked to all the next.
  Case(const std::vector<int>& replicas, double latency_s, std::int64_t kv_blocks = 4096) {
    const int layers = 12 / static_cast<int>(replicas.size());
    const auto profile = std::make_shared<const cluster::Profile>(core_profile());
    std::vector<cluster::Machine> machines;
    std::vector<int> previous{cluster::kCoordinator};
    const auto connect = [&](const std::vector<int>& stage) {
      const double share = 1.0 / static_cast<double>(previous.size() * stage.size());
      for (const int from : previous) {
        for (const int to : stage) plan.edges.push_back({from, to, 1e3, 1e3 * share, share});
      }
      previous = stage;
    };
    int begin = 0;
    for (const int count : replicas) {
      std::vector<int> stage;
      for (int i = 0; i < count; ++i) {
        stage.push_back(static_cast<int>(machines.size()));
        machines.push_back({.name = std::to_string(machines.size()), .profile = profile});
        plan.nodes.push_back({.layers = {begin, begin + layers},
                              .kv_blocks = kv_blocks,
                              .capacity_tokens_per_s = 600.0 / count});
      }
      connect(stage);
      begin += layers;
    }
    connect({cluster::kCoordinator});
    problem.cluster = cluster::Cluster(std::move(machines), {1e9, latency_s});
    problem.model = cluster::Footprint(std::vector(12, cluster::LayerFootprint{.activation_bytes = 1536}));
  }

  [[nodiscard]] Result run(const Options& options) const { return simulate(problem, plan, options); }
};

Options streams(int concurrency) {
  return {.lengths = {{64, 64}}, .concurrency = concurrency, .warmup_s = 10, .duration_s = 60};
}

TEST(Simulate, OneStreamTakesItsComputeAndItsLinks) {
  const Case far({1, 1}, 0.010);
  Options options = streams(1);
  EXPECT_NEAR(far.run(options).token_gap_s.percentiles[50], 12 * 0.7e-3 + 2 * 0.010, 2e-4);
  options.scheduler.max_run_ahead = 0;
  EXPECT_NEAR(far.run(options).token_gap_s.percentiles[50], 12 * 0.7e-3 + 3 * 0.010, 2e-4);
}

TEST(Simulate, TwoWorkersServeMuchMoreThanOneEvenOverSlowLinks) {
  const double one = Case({1}, 5e-5).run(streams(32)).decode_tokens_per_s;
  EXPECT_GT(Case({1, 1}, 5e-5).run(streams(32)).decode_tokens_per_s, 1.7 * one);
  EXPECT_GT(Case({1, 1}, 0.010).run(streams(32)).decode_tokens_per_s, 1.3 * one);
}

TEST(Simulate, JitterKeepsAWorkersMeanButLeavesAPipelineIdle) {
  const auto share_kept = [](const std::vector<int>& replicas) {
    Case shaky(replicas, 5e-5);
    const double steady = shaky.run(streams(32)).decode_tokens_per_s;
    cluster::Profile profile = core_profile();
    profile.jitter = 0.3;
    for (int i = 0; i < shaky.problem.cluster.size(); ++i)
      shaky.problem.cluster.machine(i).profile = std::make_shared<const cluster::Profile>(profile);
    return shaky.run(streams(32)).decode_tokens_per_s / steady;
  };
  EXPECT_NEAR(share_kept({1}), 1, 0.03);
  EXPECT_LT(share_kept({1, 1}), 0.95);
}

TEST(Simulate, PromptsOfASecondOrTwoKeepOtherStreamsGapsUnderThreeTimesTheMedian) {
  for (const int concurrency : {4, 16, 32}) {
    Options options = streams(concurrency);
    options.lengths.assign(20, {16, 400});
    options.lengths.push_back({4000, 1});
    options.duration_s = 600;
    const Latency gap = Case({1, 1}, 5e-5).run(options).token_gap_s;
    EXPECT_LT(gap.percentiles[99], 3 * gap.percentiles[50]) << concurrency;
  }
}

TEST(Simulate, APromptOfManySecondsIsNotMuchDelayedByAFewStreams) {
  const auto long_prompt_s = [](int concurrency) {
    Options options = streams(concurrency);
    options.lengths.assign(50, {16, 400});
    options.lengths.push_back({8000, 1});
    options.duration_s = 2000;
    return Case({1}, 5e-5).run(options).ttft_s.percentiles[99];
  };
  EXPECT_GT(long_prompt_s(1), 7);
  EXPECT_LT(long_prompt_s(5), 1.35 * long_prompt_s(1));
}

TEST(Simulate, AnOpenLoadIsServedAtItsRate) {
  Options options{.lengths = {{20, 10}}, .requests_per_s = 4, .warmup_s = 0, .duration_s = 900};
  EXPECT_NEAR(Case({1, 1}, 1e-3).run(options).decode_tokens_per_s, 40, 2);
  options.arrivals = {0, 0, 30, 10};
  EXPECT_NEAR(Case({1, 1}, 1e-3).run(options).decode_tokens_per_s, 40, 6);
}

TEST(Simulate, KvAddsUpAndEachRequestEndsOnce) {
  std::uint64_t preemptions = 0;
  for (std::uint64_t seed = 0; seed < 150; ++seed) {
    Random random(seed);
    const auto between = [&](int low, int high) {
      return low + static_cast<int>(random.below(high - low + 1));
    };
    std::vector<int> replicas(between(1, 4));
    for (int& count : replicas) count = between(1, 3);
    Options options{
        .concurrency = between(0, 40), .max_requests = 60, .warmup_s = 0, .duration_s = 1e5, .seed = seed};
    for (int i = 0; i < 10; ++i) options.lengths.push_back({between(1, 150), between(1, 150)});
    options.audit = true;
    const Result result = Case(replicas, 1e-3 * between(0, 20), between(19, 80)).run(options);
    EXPECT_EQ(result.requests_completed, 60U) << seed;
    EXPECT_EQ(result.ttft_s.count, 60U) << seed;
    EXPECT_EQ(result.counters.running + result.counters.waiting, 0) << seed;
    preemptions += result.counters.preemptions;
  }
  EXPECT_GT(preemptions, 100U);
}

TEST(Simulate, EveryPolicyServesEveryRequestAndRepeatsItselfForASeed) {
  const Case branching({2, 1, 3}, 1e-3);
  for (const char* name : {"millrace", "helix", "swarm", "random", "shortest-queue"}) {
    Options options{
        .policy = parse_policy(name), .concurrency = 6, .max_requests = 20, .warmup_s = 0, .keep_runs = true};
    const Result result = branching.run(options);
    EXPECT_EQ(result.requests_completed, 20U) << name;
    for (const StageResult& stage : result.stages) EXPECT_GT(stage.busy_share, 0) << name;
    const std::string trace = result_to_trace(branching.problem, result);
    EXPECT_TRUE(trace == result_to_trace(branching.problem, branching.run(options))) << name;
    options.seed = 1;
    EXPECT_FALSE(trace == result_to_trace(branching.problem, branching.run(options))) << name;
  }
}

TEST(Simulate, CountsRequestsThatNoRouteCanHoldAsFailed) {
  const Case small({1}, 1e-3, 8);
  Options options{.lengths = {{10, 10}, {500, 10}}, .concurrency = 2, .max_requests = 40, .warmup_s = 0};
  const Result result = small.run(options);
  EXPECT_GT(result.requests_failed, 0U);
  EXPECT_EQ(result.requests_completed + result.requests_failed, 40U);
  options.lengths = {{500, 10}};
  EXPECT_THAT([&] { (void)small.run(options); }, ThrowsMessage<InputError>(HasSubstr("holds 128 tokens")));
}

TEST(StageCosts, SlicesGainNothingFromTheGapsInHelixsProfiles) {
  Case one({1}, 0);
  one.problem.cluster.machine(0).profile =
      std::make_shared<cluster::Profile>(cluster::Profile{.decode = cluster::Curve({{2, 7}, {4, 9}, {6, 8}}),
                                                          .prompt = cluster::Curve({{250, 10}, {1000, 80}}),
                                                          .limits = {{100, 1, 100}}});
  const StageCosts costs = stage_costs(one.problem, 0, {0, 1});
  const auto layer_s = [&](double decodes, std::vector<Slice> slices) {
    return costs.layers_s({0, 1}, {decodes}, slices);
  };
  EXPECT_DOUBLE_EQ(layer_s(1, {}), 7);
  EXPECT_DOUBLE_EQ(layer_s(6, {}), 9);
  EXPECT_DOUBLE_EQ(layer_s(0, {{25, 250, false}}), 7);
  EXPECT_DOUBLE_EQ(layer_s(2, {{100, 1000, false}}), 8 + 7);
  EXPECT_DOUBLE_EQ(layer_s(2, {{100, 1000, true}, {25, 250, true}}), 8 + 1 + 9);
  EXPECT_DOUBLE_EQ(
      stage_costs(one.problem, 0, {0, 1}, 250).layers_s({0, 1}, {2}, std::vector<Slice>{{25, 250}}), 10 + 7);
}

TEST(PythonRandom, DrawsWhatPythonDoes) {
  PythonRandom small(0);
  PythonRandom large((1ULL << 40) + 5);
  for (const unsigned expected : {12623, 13781, 1326, 8484}) EXPECT_EQ(small.below(16657), expected);
  for (const unsigned expected : {16527, 8801, 898, 1526}) EXPECT_EQ(large.below(16657), expected);
}

fs::path file_of(std::string_view text) {
  const fs::path path = fs::path(::testing::TempDir()) / std::format("millrace-trace-{}.csv", getpid());
  write_file(path, text);
  return path;
}

TEST(Traces, ReadsAzuresOwnFormat) {
  const fs::path path = file_of(
      "\xEF\xBB\xBFTIMESTAMP,ContextTokens,GeneratedTokens\r\n2023-11-16 23:59:58.68,374,44\r\n\r\n"
      "2023-11-17 00:00:00.1,396,0\r\n2023-11-17T00:00:05Z, 879 ,55\r\nTotal,1649,99\r\n");
  EXPECT_THAT(read_lengths(path), ElementsAre(Lengths{374, 44}, Lengths{396, 1}, Lengths{879, 55}));
  EXPECT_THAT(read_arrivals(path), ElementsAre(2, 0, 1));
  fs::remove(path);
}

TEST(Traces, ReadsATwelveHourClock) {
  for (const char* times :
       {"2023-11-16 12:59:55 PM\n2023-11-16 01:00:02 PM", "2023-11-16 11:59:55 p.m.\n2023-11-17 12:00:02AM"})
    EXPECT_THAT(read_arrivals(file_of(std::string("TIMESTAMP\n") + times)), ElementsAre(1, 0, 1));
  fs::remove(file_of(""));
}

TEST(Traces, NamesTheLineAndTheCause) {
  EXPECT_THAT([] { read_lengths(file_of("input_tokens,output_tokens\n5,5\n-3,5\n")); },
              ThrowsMessage<InputError>(HasSubstr(".csv:3: -3 is not a whole number")));
  EXPECT_THAT([] { read_lengths(file_of("a,b\n5,5\n")); },
              ThrowsMessage<InputError>(HasSubstr("input_tokens")));
  EXPECT_THAT([] { read_arrivals(file_of("timestamp\nyesterday\n")); },
              ThrowsMessage<InputError>(HasSubstr(".csv:2: 'yesterday' is not a time")));
  EXPECT_THAT([] { read_arrivals(file_of("requests\n0\n")); },
              ThrowsMessage<InputError>(HasSubstr("no request")));
  fs::remove(file_of(""));
}

}  // namespace
}  // namespace millrace::sim
