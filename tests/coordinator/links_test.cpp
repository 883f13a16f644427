#include "coordinator/links.h"

#include <gmock/gmock.h>

namespace millrace::coordinator {
namespace {

using Purpose = LinkTable::Purpose;

constexpr cluster::Link kCrowded{1e8, 2e-3};

bool answer(LinkTable& links, LinkEnds ends, Purpose purpose, cluster::Link link) {
  links.begin_probe(ends, purpose);
  return links.record(ends.first,
                      {.peer = ends.second, .latency_s = link.latency_s, .bytes_per_s = link.bytes_per_s});
}

// Returns how many links were measured.
int join(LinkTable& links, WorkerId first, WorkerId last, const std::string& subnet,
         cluster::Link link = kCrowded) {
  int probes = 0;
  for (WorkerId id = first; id <= last; ++id) {
    for (const LinkEnds& ends : links.add(id, subnet + std::to_string(id)))
      probes += answer(links, ends, Purpose::kPlanning, link) ? 1 : 0;
  }
  return probes;
}

TEST(Links, ASmallClusterMeasuresEveryPairAndALargeOneFewMore) {
  LinkTable links;
  EXPECT_EQ(join(links, 1, 8, "10.0.0."), 8 * 8);
  EXPECT_EQ(join(links, 9, 100, "10.0.0."), 92);
  EXPECT_EQ(links.between(50, 60), kCrowded);
}

TEST(Links, AnotherSubnetIsSampledAndNotTakenForTheFirst) {
  constexpr cluster::Link kFar{1e6, 0.05};
  LinkTable links;
  join(links, 1, 20, "10.0.0.");
  EXPECT_EQ(join(links, 21, 40, "10.0.9.", kFar), 20 + 3);
  EXPECT_EQ(links.between(15, 35), kFar);
  EXPECT_EQ(links.between(15, 16), kCrowded);
}

TEST(Links, EachIsReviewedOnceTheUsedOnesFirstAndTheBetterFiguresStand) {
  LinkTable links;
  join(links, 1, 2, "10.0.0.");
  std::vector<LinkEnds> order;
  while (const std::optional<LinkEnds> next = links.next_to_review({{2, 1}, {2, 0}})) {
    order.push_back(*next);
    EXPECT_FALSE(answer(links, *next, Purpose::kReview, {1e7, 1e-4}));
  }
  EXPECT_THAT(order, testing::ElementsAre(LinkEnds(2, 1), LinkEnds(2, 0), LinkEnds(1, 2)));
  EXPECT_EQ(links.between(1, 2), (cluster::Link{kCrowded.bytes_per_s, 1e-4}));
  EXPECT_TRUE(links.take_review_news());
  EXPECT_FALSE(links.take_review_news());
}

TEST(Links, AReviewThatFailsOrDiffersLittleChangesNothing) {
  LinkTable links;
  join(links, 1, 2, "10.0.0.");
  EXPECT_FALSE(answer(links, {1, 2}, Purpose::kReview, {}));
  EXPECT_EQ(links.between(1, 2), kCrowded);
  answer(links, {2, 1}, Purpose::kReview, {1.1e8, 1.9e-3});
  EXPECT_FALSE(links.take_review_news());
}

TEST(Links, AnAssumedLinkIsCorrectedOnceItIsUsed) {
  LinkTable links;
  join(links, 1, 20, "10.0.0.");
  EXPECT_EQ(links.next_to_review({{15, 16}}), LinkEnds(15, 16));
  answer(links, {15, 16}, Purpose::kReview, {1e6, 0.05});
  EXPECT_TRUE(links.take_review_news());
  EXPECT_TRUE(answer(links, {16, 17}, Purpose::kReview, {}));
  EXPECT_FALSE(links.between(16, 17).exists());
}

TEST(Links, OneThatBreaksDuringItsReviewComesBackWithTheAnswer) {
  LinkTable links;
  join(links, 1, 2, "10.0.0.");
  links.begin_probe({1, 2}, Purpose::kReview);
  links.mark_broken({1, 2}, "reset");
  EXPECT_FALSE(links.begin_probe({1, 2}, Purpose::kPlanning));
  EXPECT_TRUE(links.record(1, {.peer = 2, .latency_s = 1e-3, .bytes_per_s = 1e8}));
  EXPECT_TRUE(links.between(1, 2).exists());
}

}  // namespace
}  // namespace millrace::coordinator
