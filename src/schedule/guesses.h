#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <span>
#include <vector>

#include "schedule/messages.h"

namespace millrace::schedule {

// How the drafter has done lately, over all requests.
class DrafterRecord {
 public:
  // That a guess is right, if those before it were.
  [[nodiscard]] double odds(float confidence) const { return odds_[bucket(confidence)]; }
  [[nodiscard]] double mean_odds() const { return mean_odds_; }
  [[nodiscard]] double guess_s() const { return guess_s_; }

  std::uint64_t scored = 0;  // Guesses, whether or not they were sent.
  std::uint64_t right = 0;

  void learn(float confidence, bool was_right);
  void learn_time(double guess_s);
  // A drafter that is not asked cannot redeem itself, so now and then it gets the benefit of the doubt.
  void count_token();

 private:
  static std::size_t bucket(float confidence);

  std::array<double, 5> odds_{0.25, 0.4, 0.55, 0.75, 0.9};
  double mean_odds_ = 0.6;
  double guess_s_ = 0;
  int unscored_tokens_ = 0;
};

// What is expected to follow a request's tokens, whether or not it has been sent.
class Guesses {
 public:
  [[nodiscard]] int size() const { return static_cast<int>(guesses_.size()); }
  [[nodiscard]] bool are_repeats() const { return repeats_; }
  [[nodiscard]] std::vector<Token> tokens(int first, int count) const;
  [[nodiscard]] std::vector<double> odds(const DrafterRecord& record) const;

  // The request has a new token.
  void confirm(Token token, DrafterRecord& record);
  void replace(std::span<const Guess> guesses, bool repeats);

  // The draft model has been asked for what follows these and the request's `length` tokens.
  void order(std::uint64_t id, int length);
  [[nodiscard]] bool is_ordered() const { return order_ != 0; }
  // False if it has been overtaken by a miss. `tokens` are the request's, and may have grown meanwhile.
  bool deliver(const Drafted& drafted, std::span<const Token> tokens, DrafterRecord& record);

 private:
  std::deque<Guess> guesses_;
  bool repeats_ = false;
  std::uint64_t order_ = 0;
  std::size_t order_position_ = 0;
};

struct DraftChoice {
  int count = 0;
  double gain = 1;  // Tokens a second, over those without drafts.
};

// As many as raise the expected tokens a second, if each lengthens the loop by the share `cost`.
DraftChoice drafts_worth_sending(std::span<const double> odds, double cost);

}  // namespace millrace::schedule
