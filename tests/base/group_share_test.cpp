#include "base/group_share.h"

#include <gtest/gtest.h>
#include <rapidcheck.h>

namespace millrace {
namespace {

TEST(GroupShare, GivesEveryUnitToOneMemberAndEveryMemberAUnit) {
  EXPECT_TRUE(rc::check([] {
    GroupShare share{
        *rc::gen::container<std::vector<int>>(*rc::gen::inRange(2, 9), rc::gen::inRange(1, 1001))};
    const int units = share.members() + *rc::gen::inRange(0, 100);
    std::int64_t end = 0;
    for (; share.member < share.members(); ++share.member) {
      RC_ASSERT(share.of(units).begin == end);
      RC_ASSERT(share.of(units).size() >= 1);
      end = share.of(units).end;
    }
    RC_ASSERT(end == units);
  }));
}

TEST(GroupShare, HoldsWholeBlocksOfARow) {
  const Split columns{0, 24, {768}};
  const Shard first = shard_of(columns, {{1, 1}, 0}, 256);
  const Shard second = shard_of(columns, {{1, 1}, 1}, 256);
  EXPECT_EQ(std::tuple(first.before, first.size(), first.after), std::tuple(0, 512, 128));
  EXPECT_EQ(std::tuple(second.before, second.size(), second.after), std::tuple(128, 512, 0));
}

}  // namespace
}  // namespace millrace
