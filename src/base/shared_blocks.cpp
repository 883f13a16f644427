#include "base/shared_blocks.h"

#include <algorithm>

namespace millrace {

SharedBlocks::Count SharedBlocks::Run::count() const {
  const auto last = [&](const std::multiset<int>& all) { return all.empty() ? begin : *all.rbegin(); };
  return {last(ends[0]) - begin, std::max(0, last(ends[1]) - last(ends[0]))};
}

SharedBlocks::Count SharedBlocks::count(int sign, bool is_cached) const {
  Count change;
  for (const auto& [run, end] : shares_) {
    const Count before = run->count();
    std::multiset<int>& ends = run->ends[is_cached ? 1 : 0];
    sign > 0 ? ends.insert(end) : ends.erase(ends.find(end));
    change.used += run->count().used - before.used;
    change.cached += run->count().cached - before.cached;
  }
  return change;
}

SharedBlocks SharedBlocks::fork(int blocks) {
  if (blocks > size()) shares_.push_back({std::make_shared<Run>(size()), blocks});
  SharedBlocks child = *this;
  child.cut_to(blocks);
  return child;
}

void SharedBlocks::cut_to(int blocks) {
  std::erase_if(shares_, [&](const Share& share) { return share.run->begin >= blocks; });
  if (!shares_.empty()) shares_.back().end = std::min(shares_.back().end, blocks);
}

}  // namespace millrace
