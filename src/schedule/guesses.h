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
  // The probability that a draft token with this confidence is right, given that those before it were.
  [[nodiscard]] double odds(float confidence) const { return odds_[bucket(confidence)]; }
  [[nodiscard]] double mean_odds() const { return mean_odds_; }
  [[nodiscard]] double guess_s() const { return guess_s_; }

  std::uint64_t scored = 0;  // Draft tokens compared with the real token, whether or not they were sent.
  std::uint64_t right = 0;

  void learn(float confidence, bool was_right);
  void learn_time(double guess_s);
  // Counts an emitted token. A drafter that is not asked cannot improve its record, so after many tokens
  // without a scored draft the record is made more hopeful, and the drafter is tried again.
  void count_token();

 private:
  static std::size_t bucket(float confidence);

  std::array<double, 5> odds_{0.25, 0.4, 0.55, 0.75, 0.9};
  double mean_odds_ = 0.6;
  double guess_s_ = 0;
  int unscored_tokens_ = 0;
};

// The draft tokens that are expected to follow a request's tokens, whether or not they have been sent.
class Guesses {
 public:
  [[nodiscard]] int size() const { return static_cast<int>(guesses_.size()); }
  [[nodiscard]] bool are_repeats() const { return repeats_; }
  [[nodiscard]] std::vector<Token> tokens(int first, int count) const;
  [[nodiscard]] std::vector<double> odds(const DrafterRecord& record) const;

  // Checks the request's new token against the first draft token. A miss discards all the draft tokens.
  void confirm(Token token, DrafterRecord& record);
  void replace(std::span<const Guess> guesses, bool repeats);

  // Records that the draft model has been asked to continue the request's `length` tokens and the draft
  // tokens held here.
  void order(std::uint64_t id, int length);
  [[nodiscard]] bool is_ordered() const { return order_ != 0; }
  // Adds the draft model's answer. Returns false if the answer is stale, as it is after a miss. `tokens` are
  // the request's, and may have grown since the order.
  bool deliver(const Drafted& drafted, std::span<const Token> tokens, DrafterRecord& record);

 private:
  std::deque<Guess> guesses_;
  bool repeats_ = false;
  std::uint64_t order_ = 0;
  std::size_t order_position_ = 0;
};

// How many draft tokens to send in a pass, and the speed-up expected from them.
struct DraftChoice {
  int count = 0;
  double gain = 1;  // Expected tokens a second, as a multiple of the rate without drafts.
};

// Chooses as many draft tokens as raise the expected tokens a second, if each one raises the inter-token
// latency by the share `cost`.
DraftChoice drafts_worth_sending(std::span<const double> odds, double cost);

}  // namespace millrace::schedule
