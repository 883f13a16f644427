#include "tune/tune.h"

#include <algorithm>

#include "base/log.h"
#include "base/progress.h"
#include "plan/annealing.h"
#include "sim/simulate.h"

namespace millrace::tune {
namespace {

constexpr double kSearchShareOfTime = 0.4;
constexpr std::size_t kMostSimulations = 8;
constexpr double kLeastShareOfBestEstimate = 0.9;
// A run is measured in the lifetimes of a request, and sees enough requests to average out their lengths.
constexpr double kWarmupLifetimes = 2.5;
constexpr double kMeasuredLifetimes = 5;
constexpr double kLeastRequests = 1000;

struct OutOfTime {};

}  // namespace

bool check_by_simulation(const plan::Problem& problem, plan::Plan& plan,
                         const std::vector<sim::Lengths>& lengths, std::uint64_t seed, double time_limit_s) {
  if (!plan.predicted || time_limit_s <= 0) return false;
  plan::Prediction& predicted = *plan.predicted;
  const plan::Deadline deadline(time_limit_s);
  const double lifetime_s = problem.workload.output_tokens * predicted.token_gap_s;
  sim::Options options{.lengths = lengths, .seed = seed};
  options.warmup_s = kWarmupLifetimes * lifetime_s;
  options.duration_s =
      std::max(kMeasuredLifetimes, kLeastRequests / predicted.concurrent_requests) * lifetime_s;
  options.progress = [&](double share_done) {
    const double spent_s = time_limit_s - deadline.left_s();
    if (deadline.passed() || (share_done > 0.1 && spent_s > 2 * time_limit_s * share_done)) throw OutOfTime();
  };
  try {
    const sim::Result result = sim::simulate(problem, plan, options);
    if (result.decode_tokens_per_s <= 0) return false;
    log::debug("estimated {:.1f} and simulated {:.1f} tokens/s", predicted.decode_tokens_per_s,
               result.decode_tokens_per_s);
    if (predicted.price_per_million_tokens) {
      *predicted.price_per_million_tokens *= predicted.decode_tokens_per_s / result.decode_tokens_per_s;
    }
    predicted.decode_tokens_per_s = result.decode_tokens_per_s;
    predicted.concurrent_requests = result.mean_running;
    predicted.token_gap_s = result.token_gap_s.mean;
    predicted.simulated = true;
    return true;
  } catch (const OutOfTime&) {
    return false;
  }
}

plan::Outcome best_plan(const plan::Problem& problem, const plan::Options& options,
                        const std::vector<sim::Lengths>& lengths) {
  if (options.objective != plan::Objective::kThroughput || options.method == plan::Method::kMilp) {
    return plan::make_plan(problem, options);
  }
  const plan::Deadline deadline(options.time_limit_s);
  plan::Options search = options;
  search.time_limit_s *= kSearchShareOfTime;
  auto outcome = plan::make_candidates(problem, search);
  if (const auto* no_fit = std::get_if<plan::NoFit>(&outcome)) return *no_fit;
  auto& plans = std::get<std::vector<plan::Plan>>(outcome);
  const auto rate = [](const plan::Plan& plan) {
    return plan.predicted ? plan.predicted->decode_tokens_per_s : 0;
  };
  const double least_estimate = kLeastShareOfBestEstimate * rate(plans[0]);
  std::erase_if(plans, [&](const plan::Plan& plan) { return rate(plan) < least_estimate; });
  plans.resize(std::min(plans.size(), kMostSimulations));

  Progress progress("Simulating the best layouts");
  std::size_t best = 0;
  for (std::size_t i = 0; i < plans.size(); ++i) {
    if (!check_by_simulation(problem, plans[i], lengths, options.seed, deadline.left_s())) break;
    if (rate(plans[i]) > rate(plans[best])) best = i;
    progress.update((i + 1.0) / plans.size());
  }
  return std::move(plans[best]);
}

}  // namespace millrace::tune
