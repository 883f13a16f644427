#include "coordinator/decide.h"

#include <gmock/gmock.h>

#include "base/system.h"
#include "coordinator/admission.h"

namespace millrace::coordinator {
namespace {

using testing::HasSubstr;

constexpr int kLayers = 40;

// Equal machines, each with room for `max_layers`, on fast links.
Question question_for(const std::vector<LayerRange>& held, int max_layers) {
  const cluster::Curve millisecond_a_token({{1, 1e-3}});
  const auto profile = std::make_shared<cluster::Profile>(
      cluster::Profile{.decode = millisecond_a_token, .prompt = millisecond_a_token});
  Question question{.has_served = true};
  std::vector<cluster::Machine> machines;
  for (const LayerRange& layers : held) {
    machines.push_back({.name = std::to_string(machines.size()),
                        .memory_bytes = 100'000'000'000,
                        .max_layers = max_layers,
                        .profile = profile});
    question.view.held.push_back({layers});
  }
  question.view.problem.cluster = cluster::Cluster(machines, {1e9, 1e-4});
  question.view.problem.model =
      cluster::Footprint(std::vector(kLayers, cluster::LayerFootprint{{100'000'000, 1000}, 1000}));
  return question;
}

std::vector<LayerRange> decided(const Question& question) {
  std::vector<LayerRange> ranges;
  for (const plan::Placement& placement : std::get<plan::Plan>(decide(question)).layout())
    ranges.push_back(placement.layers);
  return ranges;
}

TEST(Decide, LeavesLayersWhereMovingWouldGainLittle) {
  const std::vector<LayerRange> held = {{0, 21}, {21, 40}};
  EXPECT_EQ(decided(question_for(held, 30)), held);
}

TEST(Decide, MovesLayersWhereItPays) {
  const std::vector<LayerRange> even = {{0, 20}, {20, 40}};
  EXPECT_EQ(decided(question_for({{0, 30}, {30, 40}}, 30)), even);
}

TEST(Decide, ClosesAHoleFromBothSides) {
  const std::vector<LayerRange> even = {{20, 40}, {0, 20}};
  EXPECT_EQ(decided(question_for({{27, 40}, {0, 13}}, 30)), even);
}

TEST(Decide, SaysHowManyLayersHaveNoRoom) {
  EXPECT_EQ(std::get<plan::NoFit>(decide(question_for({{0, 30}}, 30))).short_layers, 10);
}

TEST(Decide, FollowsAForcedLayoutOnlyWhileItCoversTheModel) {
  Question question = question_for({{}, {}}, 40);
  question.forced = {{"0", {{0, 35}}}, {"1", {{35, 40}}}};
  EXPECT_EQ(decided(question)[0], (LayerRange{0, 35}));
  question.forced = {{"0", {{0, 35}}}, {"gone", {{35, 40}}}};
  EXPECT_TRUE(covers(std::get<plan::Plan>(decide(question)).layout(), kLayers));
}

TEST(Conditions, DriftWithLengthsAndSpeedsButNotWithNoise) {
  const Conditions before{{200, 100}, {{1, 1.0}, {2, 0.5}}};
  EXPECT_FALSE(have_drifted(before, {{205, 97}, {{1, 0.97}, {2, 0.51}}}));
  EXPECT_TRUE(have_drifted(before, {{230, 100}, before.speeds}));
  EXPECT_TRUE(have_drifted(before, {{200, 85}, before.speeds}));
  EXPECT_TRUE(have_drifted(before, {before.workload, {{1, 1.0}, {2, 0.46}}}));
  EXPECT_TRUE(have_drifted(before, {before.workload, {{1, 1.0}, {3, 0.5}}}));
}

TEST(Admission, TellsAWorkerOfAnotherProtocolBothVersions) {
  wire::JoinT join;
  join.protocol = 99;
  join.version = "9.9";
  EXPECT_THAT(find_objection({}, join)->reason,
              testing::AllOf(HasSubstr("9.9"), HasSubstr(std::string(version()))));
}

}  // namespace
}  // namespace millrace::coordinator
