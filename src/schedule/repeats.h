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

// Drafts a request's next tokens from where its last few tokens occurred before. The finder scores its
// prediction for every token, sent as a draft or not, so learning the odds costs the workers nothing.
class RepeatFinder {
 public:
  // Takes in the tokens that `tokens` has gained since the last call. The model generated those from index
  // `generated_from` on, and only they update `odds`.
  void follow(std::span<const Token> tokens, int generated_from, RepeatOdds& odds);

  // Returns the draft tokens that are at all likely. Each one's confidence is its measured odds.
  [[nodiscard]] std::vector<Guess> propose(std::span<const Token> tokens, const RepeatOdds& odds) const;

 private:
  void take(std::span<const Token> tokens);

  // Maps the hash of a few consecutive tokens to the position that follows their latest occurrence.
  std::unordered_map<std::uint64_t, int> followers_;
  int seen_ = 0;
  // The position of the next token to propose. The `length_` tokens before it equal the last ones seen.
  int source_ = 0;
  int length_ = 0;
};

}  // namespace millrace::schedule
