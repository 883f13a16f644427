#include "tune/tune.h"

#include <algorithm>
#include <format>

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

constexpr double kClearlyFaster = 1.03;

using plan::Objective;

struct OutOfTime {};

double throughput(const plan::Plan& plan) { return plan.predicted ? plan.predicted->decode_tokens_per_s : 0; }
double one_stream(const plan::Plan& plan) {
  return plan.predicted ? plan.predicted->single_stream_tokens_per_s : 0;
}
bool has_groups(const plan::Plan& plan) { return !plan::groups_in(plan.layout()).empty(); }

struct Candidates {
  std::vector<plan::Plan> plans;
  plan::NoFit failure;
  std::string no_groups;  // The reason why no plan has groups, if none has.
};

Candidates find_candidates(const plan::Problem& problem, const Options& options) {
  const Objective objective = options.search.objective;
  std::vector<Objective> objectives{objective};
  if (objective == Objective::kBalanced) objectives = {Objective::kThroughput, Objective::kLatency};
  const bool may_group = options.group_size != kNoGroups && objective != Objective::kFlow &&
                         options.search.method == plan::Method::kAuto && problem.cluster.size() > 1;
  const std::vector<plan::Groups> groupings =
      may_group ? plan::propose_groups(problem, options.group_size) : std::vector<plan::Groups>{};

  Candidates found;
  const auto search = [&](const plan::Groups& groups, double share_of_time) {
    plan::Options own = options.search;
    own.groups = groups;
    own.time_limit_s *= share_of_time;
    for (const Objective each : objectives) {
      own.objective = each;
      auto outcome = plan::make_candidates(problem, own);
      if (const auto* no_fit = std::get_if<plan::NoFit>(&outcome)) {
        found.failure = *no_fit;
        return;
      }
      auto& plans = std::get<std::vector<plan::Plan>>(outcome);
      plans.resize(each == Objective::kThroughput ? plans.size() : 1);
      for (plan::Plan& plan : plans) {
        if (std::ranges::count(found.plans, plan.layout(), &plan::Plan::layout) == 0)
          found.plans.push_back(std::move(plan));
      }
    }
  };
  const double time =
      (objective == Objective::kLatency || objective == Objective::kFlow ? 1 : kSearchShareOfTime) /
      static_cast<double>(objectives.size());
  const double part = groupings.empty() ? 1 : 0.5;
  const bool forced = options.group_size > kNoGroups;
  if (!forced) search({}, time * part);
  const plan::NoFit plain_failure = found.failure;
  for (const plan::Groups& groups : groupings)
    search(groups, time * part / static_cast<double>(groupings.size()));
  found.failure = plain_failure;
  if (forced) std::erase_if(found.plans, [](const plan::Plan& plan) { return !has_groups(plan); });
  if (may_group && std::ranges::none_of(found.plans, has_groups))
    found.no_groups =
        groupings.empty() ? plan::why_no_groups(problem, options.group_size) : "no plan with them fits";
  if (forced && found.plans.empty()) search({}, time * part);
  return found;
}

std::string explain(const plan::Plan& chosen, Objective objective, double best_throughput,
                    const Candidates& found) {
  std::string text = objective == Objective::kLatency ? "the fastest for one stream" : "the best throughput";
  if (objective == Objective::kBalanced && throughput(chosen) > 0) {
    text = std::format(
        "the fastest for one stream among the plans near the best throughput, of which it has {:.0f}%",
        100 * std::min(1.0, throughput(chosen) / best_throughput));
  }
  if (!found.no_groups.empty()) return std::format("{}; it has no groups, because {}", text, found.no_groups);
  const bool lost = !has_groups(chosen) && std::ranges::any_of(found.plans, has_groups);
  return lost ? text + "; groups would not serve that better" : text;
}

// Finds the best plans for one stream, for saturating load, and for only as much KV as `options.users` fill,
// and then tries those plans under the users' load.
plan::Outcome best_for_users(const plan::Problem& problem, Options options) {
  const plan::Deadline deadline(options.search.time_limit_s);
  const double time_limit_s = options.search.time_limit_s;
  options.search.time_limit_s /= 2;
  options.search.objective = Objective::kBalanced;
  Candidates found = find_candidates(problem, options);
  if (found.plans.empty()) return found.failure;
  plan::Problem capped = problem;
  capped.most_requests = options.users;
  options.search.objective = Objective::kThroughput;
  for (const plan::Plan& small : find_candidates(capped, options).plans) {
    plan::Outcome outcome = plan::score_layout(problem, small.layout());
    if (auto* plan = std::get_if<plan::Plan>(&outcome)) found.plans.push_back(std::move(*plan));
  }
  // Little's law gives the order in which to try the plans.
  std::ranges::stable_sort(found.plans, std::greater{}, [&](const plan::Plan& plan) {
    return 1 / (1 / (options.users * one_stream(plan) + 1e-9) + 1 / (throughput(plan) + 1e-9));
  });
  plan::Plan* best = &found.plans.front();
  if (!best->predicted) return *best;
  for (plan::Plan& plan : found.plans) {
    if (!plan.predicted || (&plan != best && deadline.passed())) break;
    simulate_users(problem, plan, options.lengths, options.search.seed, options.users);
    if (plan.predicted->under_load->decode_tokens_per_s > best->predicted->under_load->decode_tokens_per_s)
      best = &plan;
  }
  check_by_simulation(problem, *best, options.lengths, options.search.seed, time_limit_s / 4);
  best->choice = std::format("the most tokens a second for {} at once", options.users);
  return *best;
}

}  // namespace

void simulate_users(const plan::Problem& problem, plan::Plan& plan, const std::vector<plan::Lengths>& lengths,
                    std::uint64_t seed, int users) {
  if (!plan.predicted) return;
  const double gap_s = 1 / one_stream(plan) + users / throughput(plan);
  const double lifetime_s = std::min(problem.workload.output_tokens * gap_s, 1e5);
  const sim::Result result =
      sim::simulate(problem, plan,
                    {.lengths = lengths,
                     .concurrency = users,
                     .warmup_s = kWarmupLifetimes * lifetime_s,
                     .duration_s = std::max(kMeasuredLifetimes, 60.0 / users) * lifetime_s,
                     .seed = seed});
  plan.predicted->under_load = {users, result.decode_tokens_per_s,
                                result.token_gap_s.mean > 0 ? 1 / result.token_gap_s.mean : 0,
                                result.ttft_s.mean};
}

bool check_by_simulation(const plan::Problem& problem, plan::Plan& plan,
                         const std::vector<plan::Lengths>& lengths, std::uint64_t seed, double time_limit_s) {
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

plan::Outcome best_plan(const plan::Problem& problem, const Options& options) {
  const Objective objective = options.search.objective;
  if (objective == Objective::kFlow || options.search.method == plan::Method::kMilp) {
    plan::Options search = options.search;
    search.objective = Objective::kFlow;
    return plan::make_plan(problem, search);
  }
  if (options.users > 0) return best_for_users(problem, options);
  const plan::Deadline deadline(options.search.time_limit_s);
  Candidates found = find_candidates(problem, options);
  std::vector<plan::Plan>& plans = found.plans;
  if (plans.empty()) return found.failure;
  const auto finish = [&](plan::Plan chosen, double best_throughput) {
    if (options.search.method == plan::Method::kAuto)
      chosen.choice = explain(chosen, objective, best_throughput, found);
    return chosen;
  };
  if (objective == Objective::kLatency) return finish(*std::ranges::max_element(plans, {}, one_stream), 0);

  // Each search has put its own best first, with a preference for leaving layers where they are.
  std::size_t best = 0;
  for (std::size_t i = 0; i < plans.size(); ++i) {
    if (plan::groups_in(plans[i].layout()) != plan::groups_in(plans[best].layout()) &&
        throughput(plans[i]) > throughput(plans[best]))
      best = i;
  }
  std::rotate(plans.begin(), plans.begin() + std::ptrdiff_t(best), plans.begin() + std::ptrdiff_t(best) + 1);
  const std::vector<plan::Plan> estimated = plans;
  const auto simulate = [&](std::size_t i) {
    if (!plans[i].predicted || !options.simulates) return false;
    return plans[i].predicted->simulated ||
           check_by_simulation(problem, plans[i], options.lengths, options.search.seed, deadline.left_s());
  };
  Progress progress("Simulating the best layouts");
  best = 0;
  for (std::size_t i = 0, runs = 0; i < plans.size() && runs < kMostSimulations; ++i) {
    if (throughput(estimated[i]) < kLeastShareOfBestEstimate * throughput(estimated[0])) continue;
    if (!simulate(i)) break;
    if (throughput(plans[i]) > throughput(plans[best])) best = i;
    progress.update(static_cast<double>(++runs) / kMostSimulations);
  }

  std::size_t chosen = best;
  double best_throughput = throughput(plans[best]);
  for (std::size_t i = 0; i < plans.size() && objective == Objective::kBalanced; ++i) {
    if (one_stream(plans[i]) <= kClearlyFaster * one_stream(plans[chosen])) continue;
    if (throughput(estimated[i]) < kLeastShareOfBestEstimate * kNearBestThroughput * throughput(estimated[0]))
      continue;
    // An estimate is compared only with an estimate.
    const double most =
        throughput(simulate(i) && plans[best].predicted->simulated ? plans[best] : estimated[0]);
    if (throughput(plans[i]) < kNearBestThroughput * most) continue;
    chosen = i;
    best_throughput = most;
  }
  return finish(plans[chosen], best_throughput);
}

}  // namespace millrace::tune
