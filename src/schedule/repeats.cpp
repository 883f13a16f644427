#include "schedule/repeats.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/random.h"

namespace millrace::schedule {
namespace {

constexpr int kLongestKey = 4;
constexpr int kLongestRepeat = 32;  // Longer repeats are taken to predict no better than this length.

}  // namespace

RepeatOdds::RepeatOdds() : odds_{0, 0.15, 0.3, 0.45, 0.6, 0.75, 0.85, 0.9} {}

// The buckets are for lengths 0, 1, 2, 3, 4 to 7, 8 to 15, 16 to 31, and 32 or more.
std::size_t RepeatOdds::bucket(int length) {
  return length < 4 ? length : std::bit_width(static_cast<unsigned>(std::min(length, kLongestRepeat))) + 1U;
}

void RepeatOdds::learn(int length, bool went_on) {
  constexpr double kRate = 1.0 / 24;
  double& odds = odds_[bucket(length)];
  odds += kRate * ((went_on ? 1 : 0) - odds);
}

void RepeatFinder::follow(std::span<const Token> tokens, int generated_from, RepeatOdds& odds) {
  for (; seen_ < std::ssize(tokens); ++seen_) {
    const bool went_on = length_ > 0 && tokens[source_] == tokens[seen_];
    if (length_ > 0 && seen_ >= generated_from) odds.learn(length_, went_on);
    length_ = went_on ? length_ + 1 : 0;
    ++source_;
    take(tokens.first(seen_ + 1));
  }
}

// Indexes the end of `tokens`, and moves to an earlier occurrence of it if that is a longer repeat.
void RepeatFinder::take(std::span<const Token> tokens) {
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

std::vector<Guess> RepeatFinder::propose(std::span<const Token> tokens, const RepeatOdds& odds) const {
  constexpr int kMostGuesses = 64;
  constexpr double kLeastChance = 0.02;
  std::vector<Guess> guesses;
  double chance = 1;
  for (int i = 0; length_ > 0 && i < kMostGuesses; ++i) {
    chance *= odds.of(length_ + i);
    if (chance < kLeastChance) break;
    const int place = source_ + i;
    guesses.push_back({place < seen_ ? tokens[place] : guesses[place - seen_].token,
                       static_cast<float>(odds.of(length_ + i))});
  }
  return guesses;
}

}  // namespace millrace::schedule
