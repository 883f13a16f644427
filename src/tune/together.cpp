#include "tune/together.h"

#include <algorithm>
#include <cmath>

#include "plan/annealing.h"
#include "plan/fit.h"

namespace millrace::tune {
namespace {

constexpr int kDivisionRounds = 5;
constexpr double kDivisionShareOfTime = 0.6;
// Corrections are damped, because a model's throughput grows faster than its share of the pool, as its KV
// room does.
constexpr double kCorrection = 0.7;

double throughput_of(const plan::Outcome& outcome) {
  const auto* plan = std::get_if<plan::Plan>(&outcome);
  return plan != nullptr && plan->predicted ? plan->predicted->decode_tokens_per_s : 0;
}

std::vector<std::uint64_t> memory_of(const std::vector<plan::Problem>& problems) {
  std::vector<std::uint64_t> memory;
  for (const cluster::Machine& machine : problems[0].cluster.machines())
    memory.push_back(machine.memory_bytes);
  return memory;
}

std::vector<plan::Need> needs_of(const std::vector<plan::Problem>& problems,
                                 const std::vector<double>& demands) {
  std::vector<plan::Need> needs;
  for (std::size_t m = 0; m < problems.size(); ++m)
    needs.emplace_back(plan::need_of(problems[m])).demand = demands[m];
  return needs;
}

}  // namespace

bool fit_together(const std::vector<plan::Problem>& problems, const std::vector<double>& demands) {
  const auto division = plan::divide(memory_of(problems), needs_of(problems, demands), false);
  for (std::size_t m = 0; m < problems.size(); ++m) {
    if (plan::find_shortage(plan::allotted(problems[m], division[m]))) return false;
  }
  return true;
}

std::vector<Tenant> plan_together(const std::vector<plan::Problem>& problems,
                                  const std::vector<double>& demands, Options options) {
  const plan::Deadline deadline(options.search.time_limit_s);
  const auto models = static_cast<double>(problems.size());
  const std::vector<std::uint64_t> memory = memory_of(problems);
  std::vector<plan::Need> needs = needs_of(problems, demands);
  options.search.time_limit_s *= kDivisionShareOfTime / kDivisionRounds / models;

  std::vector<Tenant> best;
  std::vector<Tenant> tenants(problems.size());
  double best_multiple = -1;
  for (int round = 0; round < kDivisionRounds; ++round) {
    std::vector<double> multiples;
    for (const std::vector<plan::Allotment>& own : plan::divide(memory, needs)) {
      const std::size_t m = multiples.size();
      if (own != tenants[m].allotments) {
        tenants[m] = {own, plan::allotted(problems[m], own), plan::NoFit{}};
        tenants[m].outcome = best_plan(tenants[m].problem, options);
      }
      multiples.push_back(throughput_of(tenants[m].outcome) / demands[m]);
    }
    const auto [least, most] = std::ranges::minmax(multiples);
    if (least > best_multiple) std::tie(best, best_multiple) = std::tie(tenants, least);
    if (most == 0) break;
    for (std::size_t m = 0; m < needs.size(); ++m)
      needs[m].demand *= std::pow(most / std::max(multiples[m], most / 3), kCorrection);
  }

  options.search.time_limit_s = std::max(options.search.time_limit_s, deadline.left_s() / models);
  for (Tenant& tenant : best) {
    plan::Outcome longer = best_plan(tenant.problem, options);
    if (throughput_of(longer) > 0) tenant.outcome = std::move(longer);
  }
  return best;
}

}  // namespace millrace::tune
