#include "harvest/policy/admission.h"

#include <algorithm>
#include <tuple>

namespace millrace::harvest {
namespace {

constexpr double kTrialShare = 0.6;  // A trial step needs this share of the longest bubble.
constexpr double kStepQuantile = 0.7;
constexpr double kStepsPerPardon = 100;

}  // namespace

bool harmless(const Terms& terms, double step_s) { return step_s <= terms.latency_budget_s; }

bool fits(const Terms& terms, const Offer& offer, const Need& need) {
  if (offer.open_ended && (terms.preemptive || need.trial)) return true;
  if (need.trial) return offer.remaining_s > 0 && offer.remaining_s >= kTrialShare * terms.longest_s;
  return harmless(terms, need.step_s) || need.step_s <= offer.remaining_s + terms.latency_budget_s;
}

std::optional<int> choose(const Terms& terms, const Offer& offer, std::span<const Candidate> candidates) {
  const auto order = [](const Candidate& one) { return std::tuple(!one.need.trial, one.rank, one.slot); };
  const Candidate* best = nullptr;
  for (const Candidate& candidate : candidates) {
    if (fits(terms, offer, candidate.need) && (best == nullptr || order(candidate) < order(*best))) {
      best = &candidate;
    }
  }
  return best == nullptr ? std::nullopt : std::optional(best->slot);
}

void StepProfile::observe(double seconds, bool outstayed) {
  lengths_.add(seconds);
  if (++steps_ == 2) lengths_.keep_latest(1);
  if (steps_ > 1) strikes_ = outstayed ? strikes_ + 1 : std::max(0.0, strikes_ - 1 / kStepsPerPardon);
}

Need StepProfile::need(const Terms& terms) const {
  if (steps_ == 0) return {.trial = true};
  const double room_s = terms.longest_s + terms.latency_budget_s;
  const double cautious_s = lengths_.quantile(kStepQuantile);
  if (cautious_s <= room_s) return {.step_s = cautious_s};
  // A task that never runs is never measured again, so a few slow steps must not shut it out for good.
  const double shortest_s = lengths_.quantile(0);
  const bool hopeless = shortest_s > room_s && !harmless(terms, shortest_s);
  return {.step_s = shortest_s, .trial = hopeless && steps_ <= kStrikeLimit};
}

}  // namespace millrace::harvest
