#include "base/shared_blocks.h"

#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <list>

namespace millrace {
namespace {

// A sequence, with a number for each of its blocks. Two sequences share the blocks whose numbers are equal.
struct Holder {
  SharedBlocks shared;
  std::vector<int> blocks;
  bool is_cached = false;
};

TEST(SharedBlocks, CountsEachBlockOnceThroughForksCutsAndReleases) {
  EXPECT_TRUE(rc::check([] {
    std::list<Holder> holders;
    SharedBlocks::Count total;
    int numbers = 0;
    const auto count = [&](const Holder& holder, int sign) {
      const SharedBlocks::Count change = holder.shared.count(sign, holder.is_cached);
      total.used += change.used;
      total.cached += change.cached;
      (holder.is_cached ? total.cached : total.used) +=
          sign * (static_cast<int>(holder.blocks.size()) - holder.shared.size());
    };
    const auto grow_and_count = [&](Holder& holder) {
      for (int more = *rc::gen::inRange(0, 5); more > 0; --more) holder.blocks.push_back(++numbers);
      holder.is_cached = *rc::gen::arbitrary<bool>();
      count(holder, 1);
    };
    for (int step = 0; step < 40; ++step) {
      if (holders.empty()) grow_and_count(holders.emplace_back());
      const auto chosen =
          std::next(holders.begin(), *rc::gen::inRange<std::ptrdiff_t>(0, std::ssize(holders)));
      const int kept = *rc::gen::inRange(0, static_cast<int>(chosen->blocks.size()) + 1);
      count(*chosen, -1);
      const int action = *rc::gen::element(0, 1, 1, 2);
      if (action == 0) {
        holders.erase(chosen);
      } else if (action == 1) {
        holders.push_back(
            {chosen->shared.fork(kept), {chosen->blocks.begin(), chosen->blocks.begin() + kept}});
        grow_and_count(holders.back());
        grow_and_count(*chosen);
      } else {
        chosen->shared.cut_to(kept);
        chosen->blocks.resize(kept);
        grow_and_count(*chosen);
      }

      std::set<int> used;
      std::set<int> all;
      for (const Holder& holder : holders) {
        all.insert(holder.blocks.begin(), holder.blocks.end());
        if (!holder.is_cached) used.insert(holder.blocks.begin(), holder.blocks.end());
      }
      RC_ASSERT(total.used == std::ssize(used));
      RC_ASSERT(total.used + total.cached == std::ssize(all));
    }
  }));
}

}  // namespace
}  // namespace millrace
