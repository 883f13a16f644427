#include "coordinator/link_review.h"

#include <gmock/gmock.h>

#include "still_environment.h"

namespace millrace::coordinator {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

constexpr cluster::Link kCrowded{1e8, 2e-3};

// Requests pass members 1 and 2. Member 3 is spare.
class Review : public testing::Test {
 protected:
  Review() {
    for (const MemberId id : {1, 2, 3}) {
      Member& added = roster_.members()[id];
      added.id = id;
      added.line = std::make_unique<KeptLine>();
      for (const MemberId to : {0, 1, 2, 3}) added.links[to] = {kCrowded};
    }
    flow_.view.members = {1, 2, 3};
    flow_.plan.edges = {{.from = cluster::kCoordinator, .to = 0, .route_share = 1},
                        {.from = 0, .to = 2},
                        {.from = 0, .to = 1, .route_share = 1},
                        {.from = 1, .to = cluster::kCoordinator, .route_share = 1}};
  }

  Member& member(MemberId id) { return roster_.members().at(id); }

  std::vector<std::pair<MemberId, MemberId>> probes() {
    std::vector<std::pair<MemberId, MemberId>> all;
    for (const auto& [from, one] : roster_.members()) {
      for (const MemberId to : one.probing) all.emplace_back(from, to);
    }
    return all;
  }

  // Gives every link the same answer, and returns whether the review then had news.
  bool answer_all(wire::ProbedT answer) {
    for (const auto& [from, to] :
         {std::pair<MemberId, MemberId>{1, 0}, {1, 2}, {2, 0}, {1, 3}, {2, 1}, {2, 3}, {3, 1}, {3, 2}}) {
      EXPECT_FALSE(review_.advance(flow_));
      EXPECT_FALSE(review_.advance(flow_));
      EXPECT_THAT(probes(), ElementsAre(std::pair(from, to)));
      answer.peer = to;
      EXPECT_TRUE(review_.take(member(from), answer));
    }
    return review_.advance(flow_);
  }

  StillEnvironment environment_;
  Roster roster_{environment_};
  Flow flow_;
  LinkReview review_{roster_};
};

TEST_F(Review, MeasuresEachLinkOnceTheUsedOnesFirstAndKeepsTheBetterFigures) {
  EXPECT_TRUE(answer_all({.latency_s = 1e-4, .bytes_per_s = 1e7}));
  EXPECT_EQ(member(1).links[2].link.latency_s, 1e-4);
  EXPECT_EQ(member(1).links[2].link.bytes_per_s, kCrowded.bytes_per_s);
  EXPECT_FALSE(review_.advance(flow_));
  EXPECT_THAT(probes(), IsEmpty());
}

TEST_F(Review, ASmallDifferenceIsNoNews) {
  EXPECT_FALSE(answer_all({.latency_s = 1.9e-3, .bytes_per_s = 1.1e8}));
}

TEST_F(Review, AFailedMeasurementLeavesTheLinkAsItWas) {
  EXPECT_FALSE(answer_all({.error = "timed out"}));
  EXPECT_EQ(member(1).links[2].link.latency_s, kCrowded.latency_s);
}

TEST_F(Review, LeavesALinkThatBreaksMeanwhileToTheRoster) {
  member(1).links[0].reviewed = true;
  review_.advance(flow_);
  roster_.link_broke(member(1), member(2), "reset");
  const wire::ProbedT answer{.peer = 2, .latency_s = 1e-3, .bytes_per_s = 1e8};
  EXPECT_FALSE(review_.take(member(1), answer));
  EXPECT_TRUE(roster_.probed(member(1), answer));
  EXPECT_TRUE(member(1).links[2].link.exists());
}

TEST_F(Review, GoesOnIfTheMemberLeaves) {
  review_.advance(flow_);
  roster_.remove(1, "left", "it has drained");
  review_.advance(flow_);
  EXPECT_THAT(probes(), ElementsAre(std::pair<MemberId, MemberId>(2, 0)));
}

}  // namespace
}  // namespace millrace::coordinator
