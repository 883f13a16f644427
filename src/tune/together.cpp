#include "tune/together.h"

#include <algorithm>
#include <cmath>

namespace millrace::tune {

std::vector<Tenant> plan_together(const std::vector<plan::Problem>& problems,
                                  const std::vector<double>& demands, Options options) {
  constexpr int kRounds = 5;
  constexpr double kCorrection = 0.7;  // A model's throughput grows faster than its share, as KV room does.
  std::vector<std::uint64_t> memory;
  for (const cluster::Machine& machine : problems[0].cluster.machines())
    memory.push_back(machine.memory_bytes);
  std::vector<plan::Need> needs;
  for (std::size_t m = 0; m < problems.size(); ++m)
    needs.emplace_back(plan::need_of(problems[m])).demand = demands[m];
  options.search.time_limit_s /= static_cast<double>(kRounds * problems.size());

  std::vector<Tenant> best;
  double best_multiple = -1;
  for (int round = 0; round < kRounds; ++round) {
    std::vector<Tenant> tenants;
    std::vector<double> multiples;
    for (std::vector<plan::Allotment>& own : plan::divide(memory, needs)) {
      const std::size_t m = tenants.size();
      plan::Problem problem = plan::allotted(problems[m], own);
      plan::Outcome outcome = best_plan(problem, options);
      const auto* plan = std::get_if<plan::Plan>(&outcome);
      multiples.push_back(
          plan != nullptr && plan->predicted ? plan->predicted->decode_tokens_per_s / demands[m] : 0);
      tenants.push_back({std::move(own), std::move(problem), std::move(outcome)});
    }
    const auto [least, most] = std::ranges::minmax(multiples);
    if (least > best_multiple) std::tie(best, best_multiple) = std::tie(tenants, least);
    if (most == 0) break;
    for (std::size_t m = 0; m < needs.size(); ++m)
      needs[m].demand *= std::pow(most / std::max(multiples[m], most / 3), kCorrection);
  }
  return best;
}

}  // namespace millrace::tune
