#include <gmock/gmock.h>

#include <thread>

#include "base/random.h"
#include "harvest/client/shared.h"
#include "harvest/manager/summary.h"
#include "harvest/policy/governor.h"
#include "harvest/policy/placement.h"

namespace millrace::harvest {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

double jittered(double seconds, Random& random) { return seconds * (0.95 + 0.1 * random.uniform()); }

// Fills one bubble with steps as a task would, and returns by how much the last one outstays it.
double overrun_s(BubbleForecast& forecast, double length_s, double step_s) {
  const double deadline_s = forecast.expected_s();
  double at_s = 0;
  while (at_s < length_s && fits({}, {.remaining_s = deadline_s - at_s}, {.step_s = step_s})) at_s += step_s;
  forecast.observe(length_s);
  return std::max(0.0, at_s - length_s);
}

TEST(History, KeepsTheLatestSamplesInOrder) {
  Random random(1);
  History history;
  std::vector<double> all;
  for (int sample = 0; sample < 200; ++sample) {
    history.add(all.emplace_back(random.below(20)));
    if (sample % 70 == 69) history.keep_latest(3);
    std::vector<double> kept(all.end() - history.size(), all.end());
    std::ranges::sort(kept);
    for (int at = 1; at < history.size(); ++at) {
      ASSERT_NEAR(history.quantile(at / (history.size() - 1.0)), kept[at], 1e-9);
    }
    ASSERT_EQ(history.quantile(0), kept[0]);
  }
}

TEST(Forecast, MostBubblesOutlastIt) {
  Random random(1);
  BubbleForecast forecast;
  EXPECT_EQ(forecast.expected_s(), 0);
  int outlasted = 0;
  for (int bubble = 0; bubble < 1000; ++bubble) {
    const double length_s = jittered(0.4, random);
    outlasted += length_s >= forecast.expected_s();
    forecast.observe(length_s);
  }
  EXPECT_GT(outlasted, 680);
  EXPECT_GT(forecast.expected_s(), 0.38);
  EXPECT_LT(forecast.expected_s(1), 0.35);
}

TEST(Forecast, OverrunsStopWithinFiveStepsOfBubblesHalving) {
  for (int seed = 0; seed < 100; ++seed) {
    Random random(seed);
    BubbleForecast forecast;
    for (int step = 0; step < 40; ++step) overrun_s(forecast, jittered(0.4, random), 0.06);
    EXPECT_GT(overrun_s(forecast, jittered(0.2, random), 0.06), 0.02);
    for (int step = 1; step < 5; ++step) overrun_s(forecast, jittered(0.2, random), 0.06);
    for (int step = 5; step < 40; ++step)
      ASSERT_EQ(overrun_s(forecast, jittered(0.2, random), 0.06), 0) << seed;
  }
}

TEST(Forecast, RelearnsLongerBubblesButIgnoresOneOutlier) {
  BubbleForecast forecast;
  for (int step = 0; step < 20; ++step) forecast.observe(0.2);
  for (const double odd_s : {5.0, 0.2, 0.001, 0.2}) forecast.observe(odd_s);
  EXPECT_NEAR(forecast.expected_s(), 0.2, 0.001);
  for (int step = 0; step < 2; ++step) forecast.observe(0.6);
  EXPECT_NEAR(forecast.expected_s(), 0.6, 0.02);
}

TEST(Stretch, BlamesOnlyWhatExceedsTheNoise) {
  StretchMeter meter;
  EXPECT_EQ(meter.observe(9, true), 0);
  for (const double busy_s : {0.30, 0.31, 0.29}) EXPECT_EQ(meter.observe(busy_s, false), 0);
  EXPECT_EQ(meter.observe(0.31, true), 0);
  EXPECT_NEAR(meter.observe(0.4, true), 0.1, 1e-9);
}

TEST(Admission, AShortTaskGetsTheTailThatALongOneLeaves) {
  const std::vector<Candidate> tasks = {{.slot = 0, .rank = 1, .need = {0.01}},
                                        {.slot = 1, .rank = 0, .need = {0.1}}};
  EXPECT_EQ(choose({}, {.remaining_s = 0.15}, tasks), 1);
  EXPECT_EQ(choose({}, {.remaining_s = 0.05}, tasks), 0);
  EXPECT_EQ(choose({}, {.remaining_s = 0.005}, tasks), std::nullopt);
}

TEST(Admission, UnmeasuredWorkWaitsForALongBubbleAndThenGoesFirst) {
  const std::vector<Candidate> tasks = {{.slot = 0, .rank = 0, .need = {0.01}}, {1, 1, {.trial = true}}};
  EXPECT_EQ(choose({.longest_s = 1}, {.remaining_s = 0.3}, tasks), 0);
  EXPECT_EQ(choose({.longest_s = 1}, {.remaining_s = 0.9}, tasks), 1);
}

TEST(Admission, OpenEndedBubblesKeepToTheLatencyBudgetUnlessStepsArePreempted) {
  const Offer open{.open_ended = true};
  EXPECT_TRUE(fits({.latency_budget_s = 0.005}, open, {0.004}));
  EXPECT_FALSE(fits({.latency_budget_s = 0.005}, open, {0.006}));
  EXPECT_TRUE(fits({.latency_budget_s = 0.005}, {.open_ended = true, .remaining_s = 0.1}, {0.1}));
  EXPECT_TRUE(fits({.preemptive = true}, open, {10}));
  EXPECT_TRUE(fits({.latency_budget_s = 0.005}, {.remaining_s = 0.01}, {0.014}));
  EXPECT_FALSE(fits({.preemptive = true}, {.remaining_s = 0.01}, {0.014}));
}

TEST(StepProfile, ForgetsASlowFirstStepAndFollowsChange) {
  StepProfile profile;
  const Terms terms{.longest_s = 0.5};
  EXPECT_TRUE(profile.need(terms).trial);
  profile.observe(3, true);
  EXPECT_TRUE(profile.need(terms).trial);
  profile.observe(0.03, false);
  EXPECT_EQ(profile.need(terms).step_s, 0.03);
  for (int step = 0; step < 6; ++step) profile.observe(0.09, false);
  EXPECT_EQ(profile.need(terms).step_s, 0.09);
}

TEST(StepProfile, ThreeStrikesCloseTogetherMakeARepeatOffender) {
  StepProfile rare;
  for (int step = 0; step < 2000; ++step) rare.observe(0.01, step % 150 == 1);
  EXPECT_FALSE(rare.repeat_offender());
  StepProfile frequent;
  for (int step = 0; step < 30; ++step) frequent.observe(0.01, step % 10 == 1);
  EXPECT_TRUE(frequent.repeat_offender());
}

TEST(Governor, HoldsTheDelayUnderTheBudgetWhateverATaskDoes) {
  for (int seed = 0; seed < 20; ++seed) {
    Random random(seed);
    const double budget = 0.001 + 0.02 * random.uniform();
    Governor governor(budget);
    double total_s = 0;
    for (int tick = 0; tick < 30'000; ++tick) {
      const double delay_s = governor.holding() ? 0 : 0.05 * random.uniform();
      governor.update(0.1, delay_s);
      total_s += delay_s;
    }
    EXPECT_LE(total_s, budget * (3000 + Governor::kWindowS) + 0.05);
    EXPECT_GE(total_s, budget * 3000);
    EXPECT_GT(governor.caution(), 0.5);
  }
}

Site site(int index, double free_bytes, double bubble_s, std::vector<Resident> residents = {}) {
  return {.index = index,
          .capacity = 2,
          .free_bytes = free_bytes,
          .terms = {.longest_s = bubble_s},
          .bubbles = {{bubble_s, 0.5}},
          .residents = std::move(residents)};
}

TEST(Placement, GoesByMemoryBubbleLengthAndLoad) {
  const std::vector<Site> sites = {site(0, 3e9, 1.0), site(1, 9e9, 0.2), site(2, 16e9, 0.7, {{1, 0, 1e9}})};
  EXPECT_EQ(place({.memory_bytes = 2e9, .step_s = 0.1}, sites).site, 0);
  EXPECT_EQ(place({.memory_bytes = 4e9, .step_s = 0.1}, sites).site, 1);
  EXPECT_EQ(place({.memory_bytes = 4e9, .step_s = 0.3}, sites).site, 2);
  EXPECT_EQ(place({.priority = 1}, sites).site, 2);
  EXPECT_EQ(place({.memory_bytes = 2e9, .stage = 1}, sites).site, 1);
}

TEST(Placement, SaysWhyATaskMustWait) {
  const Placement placement =
      place({.memory_bytes = 4e9, .step_s = 0.3}, {site(0, 3e9, 1.0), site(1, 9e9, 0.2)});
  EXPECT_FALSE(placement.site);
  EXPECT_THAT(placement.reason, HasSubstr("stage 0: it has 3"));
  EXPECT_THAT(placement.reason, HasSubstr("stage 1: its longest bubble is 200"));
  EXPECT_EQ(place({}, {}).reason, "no stage is attached");
  EXPECT_TRUE(place({.step_s = 0.3, .step_is_hint = true}, {site(1, 9e9, 0.2)}).site);
}

TEST(Placement, EvictsOnlyLowerPrioritiesAndOnlyIfThatMakesRoom) {
  const std::vector<Site> sites = {site(0, 1e9, 1.0, {{1, 5, 4e9}, {2, 0, 2e9}})};
  EXPECT_THAT(place({.priority = 1, .memory_bytes = 3e9}, sites).evict, ElementsAre(2));
  EXPECT_FALSE(place({.priority = 1, .memory_bytes = 4e9}, sites).site);
  EXPECT_THAT(place({.priority = 0, .memory_bytes = 1e8}, sites).reason, HasSubstr("full"));
  EXPECT_THAT(shed({{1, 5, 4e9}, {2, 0, 1e9}, {3, 0, 2e9}}, 2.5e9), ElementsAre(3, 2));
}

TEST(Memory, KeepsHeadroomAboveTheRecentPeak) {
  MemoryForecast forecast;
  forecast.observe(1, 100, 70);
  forecast.observe(2, 100, 40);
  EXPECT_DOUBLE_EQ(forecast.lendable_bytes(), 25);
  for (int now_s = 3; now_s < 700; ++now_s) forecast.observe(now_s, 100, 40);
  EXPECT_DOUBLE_EQ(forecast.lendable_bytes(), 55);
}

// The paper's S = G - I, with an hour of training, 1% slower, and side work worth 8% of it.
TEST(Summary, TakesTheSlowdownOffTheSaving) {
  std::vector<StageRecord> stages;
  stages.reserve(5);
  for (int index = 0; index < 4; ++index) {
    stages.push_back({.job = "a", .index = index, .seconds = 3636, .bubble_s = 1500, .harvested_s = 720});
  }
  stages[1].delay_s = 36;
  const Summary summary =
      summarise(stages, {}, {.stage_per_hour = 1, .side_per_hour = 0.2, .side_speed = 0.5});
  EXPECT_NEAR(summary.jobs.at(0).time_increase.mean, 0.01, 1e-9);
  EXPECT_NEAR(summary.saving_share, 0.08 - 0.01, 1e-9);
  stages.push_back({.job = "a", .start_s = 5000, .seconds = 10});
  EXPECT_EQ(summarise(stages, {}, {}).jobs.size(), 2);
}

TEST(Published, AReaderNeverSeesHalfAValue) {
  using Words = std::array<std::uint64_t, 8>;
  static Published<Words> published;
  constexpr std::uint64_t kLast = 200'000;
  const std::jthread writer([] {
    for (std::uint64_t n = 1; n <= kLast; ++n) published.store({n, n, n, n, n, n, n, n});
  });
  for (Words seen{}; seen[0] != kLast;) {
    seen = published.load();
    ASSERT_EQ(seen[0], seen[7]);
  }
  EXPECT_EQ(published.recent().size(), 3);
}

TEST(Text, IsCutBetweenCharacters) {
  Text<4> text{};
  text.assign("abc\u00e9");
  EXPECT_EQ(text.str(), "abc");
}

// Bubbles of 100 ms, with 5% of jitter. From the 200th on, side work lengthens each by `delay_s`.
TEST(TransferMeter, ChargesWhatSideWorkAddsAndWithholdsFewBubbles) {
  for (const double delay_s : {0.0, 0.01, 0.05}) {
    Random random(1);
    TransferMeter meter;
    double caused_s = 0;
    double charged_s = 0;
    int withheld = 0;
    for (int bubble = 0; bubble < 5000; ++bubble) {
      const bool offered = !meter.wants_control();
      const double added_s = offered && bubble >= 200 ? delay_s : 0;
      withheld += offered ? 0 : 1;
      caused_s += added_s;
      charged_s += meter.observe(0.095 + 0.01 * random.uniform() + added_s, offered);
    }
    EXPECT_NEAR(charged_s, caused_s, 0.2 * caused_s + 0.5);
    EXPECT_LT(withheld, 250);
  }
}

}  // namespace
}  // namespace millrace::harvest
