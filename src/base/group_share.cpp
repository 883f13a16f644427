#include "base/group_share.h"

#include <algorithm>
#include <numeric>

namespace millrace {

bool GroupShare::is_valid(int most_members) const {
  return members() >= 2 && members() <= most_members && member >= 0 && member < members() &&
         std::ranges::all_of(weights, [](int weight) { return weight >= 1 && weight <= kMaxShareWeight; });
}

Interval GroupShare::of(int units) const {
  if (is_whole()) return {0, units};
  const std::int64_t total = std::reduce(weights.begin(), weights.end());
  Interval own;
  std::int64_t so_far = 0;
  for (int i = 0; i <= member; ++i) {
    so_far += weights[i];
    const std::int64_t nearest = (2 * so_far * units + total) / (2 * total);
    own = {own.end, std::clamp<std::int64_t>(nearest, own.end + 1, units - (members() - 1 - i))};
  }
  return own;
}

std::int64_t Shard::size() const {
  std::int64_t size = 0;
  for (const Interval& piece : pieces) size += piece.size();
  return size;
}

Shard shard_of(const Split& split, const GroupShare& share, std::int64_t block) {
  const Interval own = share.of(split.units);
  Shard shard;
  std::int64_t start = 0;
  for (const std::int64_t length : split.segments) {
    const std::int64_t unit = length / split.units;
    shard.pieces.push_back({start + own.begin * unit, start + own.end * unit});
    start += length;
  }
  if (split.axis != 0) return shard;
  shard.before = shard.pieces.front().begin % block;
  shard.after = (block - shard.pieces.back().end % block) % block;
  shard.pieces.front().begin -= shard.before;
  shard.pieces.back().end += shard.after;
  return shard;
}

}  // namespace millrace
