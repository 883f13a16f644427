#include "plan/division.h"

#include <gmock/gmock.h>

#include "base/random.h"

namespace millrace::plan {
namespace {

constexpr std::uint64_t kGigabyte = 1'000'000'000;

double time_of(const std::vector<Allotment>& own) {
  double time = 0;
  for (const Allotment& part : own) time += part.time;
  return time;
}

std::vector<cluster::Curve> at_rates(const std::vector<double>& rates) {
  std::vector<cluster::Curve> curves;
  curves.reserve(rates.size());
  for (const double rate : rates) curves.push_back(cluster::Curve({{rate, 1}}));
  return curves;
}

TEST(Division, GivesTheMemoryToTheModelThatKvRoomHoldsBack) {
  // The machines are equally fast, and a batch of any size takes about as long as one token.
  const std::vector batch_s(2, cluster::Curve({{1, 1}, {256, 1.1}}));
  const Need lean{.batch_s = batch_s, .least_bytes = kGigabyte, .request_bytes = kGigabyte / 10};
  const Need hungry{.batch_s = batch_s, .least_bytes = kGigabyte, .request_bytes = kGigabyte};
  for (const std::size_t large : {0, 1}) {
    std::vector memory(2, 10 * kGigabyte);
    memory[large] = 100 * kGigabyte;
    const auto division = divide(memory, {lean, hungry});
    EXPECT_EQ(division[1][large].time, 1);
    EXPECT_GT(std::min(lean.throughput(division[0]), hungry.throughput(division[1])), 80);
  }
}

TEST(Division, GivesEachModelTheMachinesThatSuitIt) {
  const auto division = divide(std::vector(2, 10 * kGigabyte),
                               {Need{.batch_s = at_rates({10, 1})}, Need{.batch_s = at_rates({1, 10})}});
  EXPECT_EQ(division[0][0], (Allotment{1, 10 * kGigabyte}));
  EXPECT_EQ(division[1][1], (Allotment{1, 10 * kGigabyte}));
}

TEST(Division, FollowsDemandButNotEverySmallShift) {
  const std::vector memory(4, 10 * kGigabyte);
  std::vector<Need> needs = {Need{.batch_s = at_rates({1, 1, 1, 1}), .demand = 3},
                             Need{.batch_s = at_rates({1, 1, 1, 1}), .demand = 1}};
  const auto first = divide(memory, needs);
  EXPECT_EQ(time_of(first[0]), 3);
  for (const int m : {0, 1}) needs[m].current = first[m];
  needs[1].demand = 1.2;
  EXPECT_EQ(divide(memory, needs), first);
  needs[1].demand = 9;
  EXPECT_EQ(time_of(divide(memory, needs)[1]), 3);
}

TEST(Division, AnIdleModelKeepsItsMemoryAndNoneIsGivenTwice) {
  Random random(1);
  for (int round = 0; round < 300; ++round) {
    std::vector<std::uint64_t> memory(1 + random.below(6));
    std::uint64_t total = 0;
    for (std::uint64_t& bytes : memory) total += bytes = (4 + random.below(60)) * kGigabyte;
    std::vector<Need> needs(1 + random.below(4));
    for (Need& need : needs) {
      for (std::size_t i = 0; i < memory.size(); ++i)
        need.batch_s.push_back(at_rates({0.1 + random.uniform()})[0]);
      need.request_bytes = random.below(kGigabyte);
      need.least_bytes = random.below(total * 9 / 10 / needs.size());
      need.demand = random.below(2) == 0 ? 0 : random.uniform();
    }
    const auto division = divide(memory, needs);
    for (std::size_t m = 0; m < needs.size(); ++m) {
      std::uint64_t bytes = 0;
      for (std::size_t i = 0; i < memory.size(); ++i) {
        bytes += division[m][i].time > 0 ? division[m][i].memory_bytes : 0;
        ASSERT_LE(division[m][i].memory_bytes, memory[i]) << round;
        memory[i] -= division[m][i].memory_bytes;
      }
      EXPECT_GE(bytes, needs[m].least_bytes) << round;
    }
  }
}

TEST(Division, TheEarlierModelWinsIfOnlyOneFits) {
  const auto division =
      divide({10 * kGigabyte}, {Need{.batch_s = at_rates({1}), .least_bytes = 7 * kGigabyte, .demand = 0},
                                Need{.batch_s = at_rates({1}), .least_bytes = 7 * kGigabyte, .demand = 5}});
  EXPECT_GE(division[0][0].memory_bytes, 7 * kGigabyte);
}

}  // namespace
}  // namespace millrace::plan
