#include "tune/what_if.h"

#include <algorithm>
#include <set>

namespace millrace::tune {
namespace {

using cluster::kCoordinator;

constexpr int kMostMachines = 16;
constexpr std::size_t kMostTypes = 4;
constexpr double kSearchS = 0.25;
// The link that is assumed when a cluster of one machine gets a second.
constexpr cluster::Link kFirstLink{125e6, 0.5e-3};

plan::Problem with_twin(plan::Problem problem, int twin) {
  const cluster::Cluster old = problem.cluster;
  std::vector<cluster::Machine> machines = old.machines();
  machines.push_back(old.machine(twin));
  cluster::Link best = old.size() == 1 ? kFirstLink : cluster::Link{};
  for (int other = 0; other < old.size(); ++other) {
    if (other != twin && old.link(twin, other).bytes_per_s > best.bytes_per_s) best = old.link(twin, other);
  }
  problem.cluster = cluster::Cluster(machines);
  for (int from = kCoordinator; from <= old.size(); ++from) {
    for (int to = kCoordinator; to <= old.size(); ++to) {
      const int a = from == old.size() ? twin : from;
      const int b = to == old.size() ? twin : to;
      problem.cluster.set_link(from, to, a == b && from != to ? best : old.link(a, b));
    }
  }
  return problem;
}

plan::Problem with_faster_links(plan::Problem problem) {
  for (int from = kCoordinator; from < problem.cluster.size(); ++from) {
    for (int to = kCoordinator; to < problem.cluster.size(); ++to) {
      const cluster::Link link = problem.cluster.link(from, to);
      problem.cluster.set_link(from, to, {10 * link.bytes_per_s, link.latency_s / 10});
    }
    if (from != kCoordinator) problem.cluster.machine(from).nic_bytes_per_s.reset();
  }
  return problem;
}

}  // namespace

std::vector<Upgrade> weigh_upgrades(const plan::Problem& problem, Options options) {
  if (problem.cluster.size() > kMostMachines) return {};
  options.simulates = false;
  options.users = 0;
  options.search.current.clear();
  options.search.time_limit_s = kSearchS;
  const auto best = [&](const plan::Problem& changed, plan::Objective objective) {
    options.search.objective = objective;
    const plan::Outcome outcome = best_plan(changed, options);
    const auto* plan = std::get_if<plan::Plan>(&outcome);
    if (plan == nullptr || !plan->predicted) return 0.0;
    return objective == plan::Objective::kLatency ? plan->predicted->single_stream_tokens_per_s
                                                  : plan->predicted->decode_tokens_per_s;
  };
  const double many = best(problem, plan::Objective::kThroughput);
  const double one = best(problem, plan::Objective::kLatency);
  if (many == 0 || one == 0) return {};
  std::vector<Upgrade> upgrades;
  const auto weigh = [&](std::string change, const plan::Problem& changed) {
    // No upgrade counts as a loss, since the plan for the unchanged cluster is still possible.
    upgrades.push_back({std::move(change), std::max(1.0, best(changed, plan::Objective::kThroughput) / many),
                        std::max(1.0, best(changed, plan::Objective::kLatency) / one)});
  };
  std::set<std::string> types;
  for (int i = 0; i < problem.cluster.size() && types.size() < kMostTypes; ++i) {
    const std::string& type = problem.cluster.machine(i).type;
    if (types.insert(type).second) weigh("one more " + type, with_twin(problem, i));
  }
  if (problem.cluster.size() > 1)
    weigh("links with ten times the bandwidth and a tenth of the latency", with_faster_links(problem));
  return upgrades;
}

}  // namespace millrace::tune
