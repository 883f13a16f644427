#include "schedule/drafter.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/random.h"

namespace millrace::schedule {
namespace {

constexpr int kLongestKey = 4;
constexpr int kLongestRepeat = 32;  // Longer ones are as good.

}  // namespace

RepeatOdds::RepeatOdds() : odds_{0, 0.15, 0.3, 0.45, 0.6, 0.75, 0.85, 0.9} {}

// 0, 1, 2, 3, then 4 to 7, 8 to 15, 16 to 31, and the rest.
std::size_t RepeatOdds::bucket(int length) {
  return length < 4 ? length : std::bit_width(static_cast<unsigned>(std::min(length, kLongestRepeat))) + 1U;
}

void RepeatOdds::learn(int length, bool went_on) {
  constexpr double kRate = 1.0 / 24;
  double& odds = odds_[bucket(length)];
  odds += kRate * ((went_on ? 1 : 0) - odds);
}

void Drafter::follow(std::span<const Token> tokens, int generated_from, RepeatOdds& odds) {
  for (; seen_ < std::ssize(tokens); ++seen_) {
    const bool went_on = length_ > 0 && tokens[source_] == tokens[seen_];
    if (length_ > 0 && seen_ >= generated_from) odds.learn(length_, went_on);
    length_ = went_on ? length_ + 1 : 0;
    ++source_;
    take(tokens.first(seen_ + 1));
  }
}

// Indexes the end of `tokens`, and moves to an earlier occurrence of it if that is a longer repeat.
void Drafter::take(std::span<const Token> tokens) {
  const int end = static_cast<int>(tokens.size());
  std::uint64_t hash = 0;
  for (int n = 1; n <= std::min(end, kLongestKey); ++n) {
    hash = mix(hash + static_cast<std::uint32_t>(tokens[end - n]) + 1);
    if (n == 3) continue;
    const int earlier = std::exchange(followers_[hash], end);
    if (length_ >= kLongestRepeat) continue;
    int length = 0;
    while (length < std::min(earlier, kLongestRepeat) &&
           tokens[earlier - length - 1] == tokens[end - length - 1]) {
      ++length;
    }
    if (length > length_) {
      length_ = length;
      source_ = earlier;
    }
  }
}

std::vector<Token> Drafter::propose(std::span<const Token> tokens, int most, double cost,
                                    const RepeatOdds& odds) const {
  constexpr double kMargin = 1.25;  // The cost is only a model's.
  std::vector<Token> drafts;
  double chance = 1;
  double expected = 1;
  double time = 1;
  for (int i = 0; length_ > 0 && i < most; ++i) {
    chance *= odds.of(length_ + i);
    if (chance / expected <= kMargin * cost / time) break;
    expected += chance;
    time += cost;
    const int place = source_ + i;
    drafts.push_back(place < seen_ ? tokens[place] : drafts[place - seen_]);
  }
  return drafts;
}

}  // namespace millrace::schedule
