#include "schedule/guesses.h"

#include <algorithm>
#include <cmath>

namespace millrace::schedule {

std::size_t DrafterRecord::bucket(float confidence) {
  return confidence >= 0 ? static_cast<std::size_t>(std::min(5 * confidence, 4.0F)) : 0;
}

void DrafterRecord::learn(float confidence, bool was_right) {
  ++scored;
  right += was_right ? 1 : 0;
  constexpr double kRate = 1.0 / 32;
  for (double* odds : {&odds_[bucket(confidence)], &mean_odds_})
    *odds = std::lerp(*odds, was_right ? 1 : 0, kRate);
  unscored_tokens_ = 0;
}

void DrafterRecord::learn_time(double guess_s) {
  constexpr double kRate = 1.0 / 8;
  if (guess_s > 0 && std::isfinite(guess_s))
    guess_s_ = guess_s_ > 0 ? std::lerp(guess_s_, guess_s, kRate) : guess_s;
}

void DrafterRecord::count_token() {
  constexpr int kPatienceTokens = 256;
  if (++unscored_tokens_ < kPatienceTokens) return;
  unscored_tokens_ = 0;
  mean_odds_ = std::max(mean_odds_, 0.5);
  guess_s_ /= 2;
}

std::vector<Token> Guesses::tokens(int first, int count) const {
  std::vector<Token> tokens(count);
  for (int i = 0; i < count; ++i) tokens[i] = guesses_[first + i].token;
  return tokens;
}

std::vector<double> Guesses::odds(const DrafterRecord& record) const {
  std::vector<double> odds;
  odds.reserve(guesses_.size());
  for (const Guess& guess : guesses_)
    odds.push_back(repeats_ ? guess.confidence : record.odds(guess.confidence));
  return odds;
}

void Guesses::confirm(Token token, DrafterRecord& record) {
  if (guesses_.empty()) return;
  const bool right = guesses_.front().token == token;
  if (!repeats_) record.learn(guesses_.front().confidence, right);
  right ? guesses_.pop_front() : replace({}, false);
}

void Guesses::replace(std::span<const Guess> guesses, bool repeats) {
  guesses_.assign(guesses.begin(), guesses.end());
  repeats_ = repeats && !guesses.empty();
  order_ = 0;
}

void Guesses::order(std::uint64_t id, int length) {
  order_ = id;
  order_position_ = length + guesses_.size();
  repeats_ = false;
}

bool Guesses::deliver(const Drafted& drafted, std::span<const Token> tokens, DrafterRecord& record) {
  if (order_ == 0 || drafted.order != order_) return false;
  order_ = 0;
  guesses_.insert(guesses_.end(), drafted.guesses.begin(), drafted.guesses.end());
  for (std::size_t i = order_position_; i < tokens.size(); ++i) confirm(tokens[i], record);
  return true;
}

DraftChoice drafts_worth_sending(std::span<const double> odds, double cost) {
  // A draft token must pay by this margin, since `cost` is only an estimate.
  constexpr double kMargin = 1.25;
  int count = 0;
  double chance = 1;
  double expected = 1;
  double time = 1;
  for (; count < std::ssize(odds); ++count) {
    chance *= odds[count];
    if (chance / expected <= kMargin * cost / time) break;
    expected += chance;
    time += cost;
  }
  return {count, expected / time};
}

}  // namespace millrace::schedule
