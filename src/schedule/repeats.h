#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

#include "schedule/messages.h"

namespace millrace::schedule {

// How often a repeat of a given length has gone on for one more token, over the recent tokens of all
// requests.
class RepeatOdds {
 public:
  RepeatOdds();

  [[nodiscard]] double of(int length) const { return odds_[bucket(length)]; }
  void learn(int length, bool went_on);

 private:
  static std::size_t bucket(int length);

  std::array<double, 8> odds_{};
};

// Guesses a request's next tokens from where its last few occurred before. It scores its guess for every
// token, sent as a draft or not, so learning the odds costs the workers nothing.
class RepeatFinder {
 public:
  // Takes in what `tokens` has gained since the last call. Those from `generated_from` on are the model's
  // own.
  void follow(std::span<const Token> tokens, int generated_from, RepeatOdds& odds);

  // The guesses that are at all likely. Each one's confidence is its measured odds.
  [[nodiscard]] std::vector<Guess> propose(std::span<const Token> tokens, const RepeatOdds& odds) const;

 private:
  void take(std::span<const Token> tokens);

  std::unordered_map<std::uint64_t, int>
      followers_;  // From the hash of a few tokens to the place after them.
  int seen_ = 0;
  int source_ = 0;  // The place of the guess; the `length_` tokens before it equal the last ones seen.
  int length_ = 0;
};

}  // namespace millrace::schedule
