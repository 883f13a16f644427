#include "llama/bands.h"

#include <gtest/gtest.h>

#include <numeric>
#include <set>

#include "base/random.h"

namespace millrace::llama {
namespace {

constexpr int kCells = 1 << 18;

struct RandomBatch {
  explicit RandomBatch(Random& random) : lists(1 + random.below(40)) {
    for (std::vector<std::int32_t>& cells : lists) {
      const auto length = static_cast<int>(1 + random.below(1 << random.below(17)));
      const auto stride = static_cast<int>(1 + random.below(2));
      for (int i = 0; i < length; ++i) cells.push_back(kCells - 2 - stride * (length - 1 - i));
      const int tokens =
          std::min<int>(length, random.below(3) > 0 ? 1 : 1 + random.below(1 << random.below(10)));
      for (int end = length - tokens + 1; end <= length; ++end)
        visibility.tokens.push_back({cells.data(), 0, 0, end});
    }
  }

  std::vector<std::vector<std::int32_t>> lists;
  Visibility visibility;
};

TEST(Bands, SeatEveryLaneOfTheBatchThatTheyWereMadeFor) {
  Random random(1);
  for (int round = 0; round < 90; ++round) {
    const auto reach = static_cast<Reach>(round % 3);
    const RandomBatch batch(random);
    const std::vector<Lane> lanes = lanes_of(batch.visibility, reach);
    const Bands bands = bands_for(lanes, regular_size(std::ssize(batch.visibility.tokens)), kCells, reach);
    const std::optional<std::vector<LanePosition>> lane_positions = find_lane_positions(bands, lanes);
    ASSERT_TRUE(lane_positions) << "round " << round;
    std::set<std::pair<int, int>> taken;
    int tokens = 0;
    for (std::size_t i = 0; i < lanes.size(); ++i) {
      const auto [index, place] = lane_positions.value()[i];
      const Band& band = bands.bands[index];
      EXPECT_EQ(lanes[i].first, std::exchange(tokens, tokens + lanes[i].tokens));
      EXPECT_TRUE(taken.emplace(index, place).second && place < band.lanes);
      EXPECT_TRUE(lanes[i].tokens <= band.tokens && lanes[i].keys <= band.keys);
      EXPECT_LE(band.first_cell.value_or(0) + band.keys, kCells);
      // Only a quantized cache copies more than the working memory allows for.
      EXPECT_TRUE(reach != Reach::kGathered || band.first_cell ||
                  band.lanes * band.keys <= kMostGatheredKeys);
    }
    EXPECT_EQ(tokens, std::ssize(batch.visibility.tokens));
  }
}

}  // namespace
}  // namespace millrace::llama
