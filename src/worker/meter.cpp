#include "worker/meter.h"

#include <cmath>

namespace millrace::worker {
namespace {

constexpr double kSpeedWindowS = 3;  // A stage's speed is averaged over about this much computing.

}  // namespace

void Meter::record(StageId stage, const Run& run, double seconds) {
  const std::lock_guard lock(mutex_);
  has_news_ = true;
  Account& account = accounts_[stage];
  account.status.tokens += run.tokens;
  account.status.entered_tokens += run.entered_tokens;
  account.status.busy_s += seconds;
  for (const auto& [to, batch] : run.batches) account.sent_tokens[to] += batch.tokens.size();
  if (!run.results.results.empty()) account.sent_tokens[schedule::kCoordinator] += run.tokens;
  const double kept = std::exp(-seconds / kSpeedWindowS);
  account.recent_expected_s = kept * account.recent_expected_s + run.expected_s;
  account.recent_actual_s = kept * account.recent_actual_s + seconds - run.waited_s;
}

void Meter::set_used_blocks(StageId stage, int blocks) {
  const std::lock_guard lock(mutex_);
  has_news_ |= std::exchange(accounts_[stage].status.kv_blocks_used, blocks) != blocks;
}

void Meter::forget(StageId stage) {
  const std::lock_guard lock(mutex_);
  accounts_.erase(stage);
}

bool Meter::has_news() const {
  const std::lock_guard lock(mutex_);
  return has_news_;
}

std::vector<std::unique_ptr<wire::StageStatusT>> Meter::take_report() {
  const std::lock_guard lock(mutex_);
  std::vector<std::unique_ptr<wire::StageStatusT>> report;
  has_news_ = false;
  for (auto& [stage, account] : accounts_) {
    wire::StageStatusT& status = *report.emplace_back(std::make_unique<wire::StageStatusT>(account.status));
    account.status = {.kv_blocks_used = status.kv_blocks_used};
    has_news_ |= status.tokens > 0;  // If nothing more happens, the next report says that the rate is zero.
    status.stage = stage;
    for (const auto& [to, tokens] : std::exchange(account.sent_tokens, {}))
      status.sent.emplace_back(to, tokens);
    // Both times are padded with kPriorS, which pulls the speed towards 1 until more than a few batches have
    // run.
    constexpr double kPriorS = kSpeedWindowS / 10;
    status.speed = (account.recent_expected_s + kPriorS) / (account.recent_actual_s + kPriorS);
  }
  return report;
}

}  // namespace millrace::worker
