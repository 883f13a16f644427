#include "plan/chains.h"

#include <algorithm>
#include <numeric>

namespace millrace::plan {
namespace {

using cluster::kCoordinator;
using Machines = std::vector<int>;
using Route = std::vector<std::pair<int, LayerRange>>;

constexpr int kMostMachines = 256;
constexpr std::size_t kMostStarts = 32;
constexpr int kBisections = 30;

LayerRange longest_range(const Costs& costs, int machine, int begin, double flow) {
  for (int end = std::min(costs.layers(), begin + costs.max_layers(machine)); end > begin; --end) {
    if (costs.stage(machine, {begin, end}).capacity >= flow) return {begin, end};
  }
  return {};
}

// Walks from `first`, always on to the machine with the fewest ways onward, so that the walk uses up a region
// before it takes the machine that leads out.
Route walk(const Costs& costs, const Machines& machines, int first, double flow) {
  // Each pair is a machine's number of ways onward, and the machine.
  std::vector<std::pair<int, int>> unused;
  const auto leads = [&](int from, int to) {
    return from != to && costs.link_capacity(from, to) >= flow ? 1 : 0;
  };
  for (const int from : machines)
    unused.emplace_back(std::ranges::count_if(machines, [&](int to) { return leads(from, to); }), from);
  Route chain;
  for (int at = kCoordinator, layer = 0; layer < costs.layers();) {
    std::ranges::sort(unused);
    const auto next = std::ranges::find_if(unused, [&](const auto& entry) {
      const int to = entry.second;
      const LayerRange range = longest_range(costs, to, layer, flow);
      const bool goes_on = range.end == costs.layers() ? leads(to, kCoordinator) > 0 : entry.first > 0;
      return (layer > 0 || to == first) && !range.empty() && goes_on &&
             costs.link_capacity(at, to, layer) >= flow;
    });
    if (next == unused.end()) return {};
    at = next->second;
    unused.erase(next);
    for (auto& [ways, from] : unused) ways -= leads(from, at);
    layer = chain.emplace_back(at, longest_range(costs, at, layer, flow)).second.end;
  }
  return chain;
}

Route best_chain(const Costs& costs, const Machines& machines, double bound, const Deadline& deadline) {
  Route best;
  double low = 0;
  double high = 2 * bound;
  for (int step = 0; step < kBisections && !deadline.passed(); ++step) {
    const double flow = (low + high) / 2;
    Machines useful = machines;
    std::erase_if(useful,
                  [&](int one) { return costs.max_layers(one) == 0 || costs.best_capacity(one, 1) < flow; });
    Route chain;
    for (std::size_t i = 0; i < useful.size() && chain.empty(); i += 1 + useful.size() / kMostStarts)
      chain = walk(costs, useful, useful[i], flow);
    (chain.empty() ? high : low) = flow;
    if (!chain.empty()) best = std::move(chain);
  }
  return best;
}

// Two machines are in one region if they have most of their fastest links' other ends in common.
std::vector<Machines> regions_of(const Costs& costs, Machines rest) {
  std::vector<std::vector<bool>> near(costs.machines(), std::vector<bool>(costs.machines()));
  for (const int from : rest) {
    double fastest = 0;
    for (const int to : rest) fastest = std::max(fastest, to == from ? 0 : costs.link_capacity(from, to));
    for (const int to : rest) near[from][to] = to == from || 2 * costs.link_capacity(from, to) >= fastest;
  }
  std::vector<Machines> regions;
  while (!rest.empty()) {
    const auto others = std::ranges::stable_partition(rest, [&, seed = rest.front()](int one) {
      int balance = 0;
      for (int i = 0; i < costs.machines(); ++i)
        balance += near[seed][i] != near[one][i] ? -1 : near[one][i] ? 1 : 0;
      return balance >= 0;
    });
    regions.emplace_back(rest.begin(), others.begin());
    rest.erase(rest.begin(), others.begin());
  }
  return regions;
}

}  // namespace

std::vector<Layout> regional_chains(const Costs& costs, double bound, const Deadline& deadline) {
  Machines all(costs.machines());
  std::iota(all.begin(), all.end(), 0);
  const auto has_slow_link = [&](int from) {
    return std::ranges::any_of(all,
                               [&](int to) { return to != from && costs.link_capacity(from, to) < bound; });
  };
  if (costs.machines() > kMostMachines || std::ranges::none_of(all, has_slow_link)) return {};
  const auto place = [&](const Machines& machines, Layout& layout) {
    const Route chain = best_chain(costs, machines, bound, deadline);
    for (const auto& [machine, range] : chain) layout[machine].layers = range;
    return !chain.empty();
  };
  std::vector<Layout> layouts(2, Layout(costs.machines()));
  place(all, layouts[0]);
  Machines too_few;
  for (const Machines& region : regions_of(costs, all)) {
    if (!place(region, layouts[1])) too_few.insert(too_few.end(), region.begin(), region.end());
  }
  place(too_few, layouts[1]);
  return layouts;
}

}  // namespace millrace::plan
