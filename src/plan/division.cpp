#include "plan/division.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "plan/annealing.h"

namespace millrace::plan {
namespace {

using Division = std::vector<std::vector<Allotment>>;

constexpr int kLeastSlicesOfMachine = 8;
constexpr double kLeastWeight = 0.05;  // A model that is idle now must be able to answer.
// By kWholeMachineBonus, a model prefers a machine of which it already has a part to an untouched one, and an
// untouched one to one that other models use. By kStayingBonus, it prefers a machine that it is on now.
constexpr double kWholeMachineBonus = 1.3;
constexpr double kStayingBonus = 1.1;
constexpr double kWorthKeeping = 0.8;
constexpr double kWorthTrading = 1.02;
// The cost of a model on one more machine, or on one where it must load weights, as a share of that machine.
constexpr double kSeatCost = 0.1;
constexpr double kSharpness = 16;  // The sharpness of the soft minimum over the models.

// A machine's time is handed out in so many equal slices, which are enough for every model to get some.
int slices_for(const std::vector<Need>& needs) {
  return kLeastSlicesOfMachine * (1 + static_cast<int>(needs.size() - 1) / 4);
}

double total_worth(const Need& need) {
  double total = 1e-12;
  for (std::size_t i = 0; i < need.batch_s.size(); ++i) total += need.worth(i);
  return total;
}

// The part of the pool's time that each model should have.
std::vector<double> weights_of(const std::vector<Need>& needs) {
  std::vector<double> weights;
  weights.reserve(needs.size());
  for (const Need& need : needs) weights.push_back(need.demand / total_worth(need));
  const double sum = std::reduce(weights.begin(), weights.end());
  for (double& weight : weights) weight = sum > 0 ? std::max(weight / sum, kLeastWeight) : 1;
  return weights;
}

// Hands out the machines' time in small parts. Each time, the model that is furthest behind takes from the
// machine where its advantage is greatest.
Division divide_time(std::size_t machines, const std::vector<Need>& needs,
                     const std::vector<double>& weights) {
  std::vector<std::vector<double>> value;
  std::vector<double> price(machines);
  for (std::size_t m = 0; m < needs.size(); ++m) {
    value.emplace_back(machines);
    const double total = total_worth(needs[m]);
    for (std::size_t i = 0; i < machines; ++i)
      price[i] += weights[m] * (value[m][i] = needs[m].worth(i) / total);
  }
  Division division(needs.size(), std::vector<Allotment>(machines));
  std::vector<int> left(machines, slices_for(needs));
  for (std::vector<double> progress(needs.size()); std::isfinite(std::ranges::min(progress));) {
    const auto m = static_cast<std::size_t>(std::ranges::min_element(progress) - progress.begin());
    std::size_t best = machines;
    double best_appeal = 0;
    for (std::size_t i = 0; i < machines; ++i) {
      if (left[i] == 0 || value[m][i] == 0) continue;
      const bool stays = !needs[m].current.empty() && needs[m].current[i].time > 0;
      const double bonus = division[m][i].time > 0        ? kWholeMachineBonus
                           : left[i] == slices_for(needs) ? 1
                                                          : 1 / kWholeMachineBonus;
      const double appeal = value[m][i] / price[i] * bonus * (stays ? kStayingBonus : 1);
      if (appeal > best_appeal) std::tie(best, best_appeal) = std::tie(i, appeal);
    }
    if (best == machines) {
      progress[m] = INFINITY;
      continue;
    }
    --left[best];
    division[m][best].time += 1.0 / slices_for(needs);
    progress[m] += value[m][best] / slices_for(needs) / weights[m];
  }
  return division;
}

// Moves memory to model `m` until it fits. Its own machines come first, and memory that other models can
// spare is taken before memory that later models need.
void make_room(std::size_t m, const std::vector<Need>& needs, Division& division) {
  std::vector<Allotment>& own = division[m];
  for (const bool only_spare : {true, false}) {
    std::vector<std::pair<std::size_t, std::size_t>> sources;
    for (std::size_t other = only_spare ? 0 : m + 1; other < needs.size(); ++other) {
      for (std::size_t i = 0; i < own.size() && other != m; ++i) {
        if (needs[m].worth(i) > 0 && division[other][i].memory_bytes > 0) sources.emplace_back(other, i);
      }
    }
    std::ranges::stable_sort(sources, std::greater{}, [&](const auto& source) {
      return std::pair(own[source.second].memory_bytes > 0,
                       division[source.first][source.second].memory_bytes);
    });
    for (const auto& [other, i] : sources) {
      const double short_bytes = -needs[m].spare_bytes(own);
      if (short_bytes <= 0) return;
      Allotment& theirs = division[other][i];
      const auto waste =
          static_cast<double>(needs[m].wasted_bytes - std::min(needs[m].wasted_bytes, own[i].memory_bytes));
      const double bytes = std::min({short_bytes + waste + 1, static_cast<double>(theirs.memory_bytes),
                                     only_spare ? needs[other].spare_bytes(division[other]) : INFINITY});
      if (bytes <= waste) continue;
      theirs.memory_bytes -= static_cast<std::uint64_t>(bytes);
      own[i].memory_bytes += static_cast<std::uint64_t>(bytes);
      // The model cannot hold layers on a machine without some of that machine's time.
      const double time = own[i].time > 0 ? 0 : std::min(1.0 / slices_for(needs), theirs.time / 2);
      own[i].time += time;
      theirs.time -= time;
    }
  }
}

// Ranks a division: first by the number of models that fit, and then by how well the worst of them is served.
std::pair<int, double> merit(const std::vector<Need>& needs, const std::vector<double>& weights,
                             const Division& division) {
  std::pair<int, double> merit(0, INFINITY);
  for (std::size_t m = 0; m < needs.size(); ++m) {
    if (needs[m].spare_bytes(division[m]) < 0) continue;
    const double served = needs[m].throughput(division[m]) / total_worth(needs[m]) / weights[m];
    merit = {merit.first + 1, std::min(merit.second, served)};
  }
  return merit;
}

// Speed alone cannot tell what a machine's memory is worth to a model, since that depends on its other
// machines. So the models trade machines, and halves of their parts, by annealing.
Division trade(const std::vector<Need>& needs, const std::vector<double>& weights, Division division) {
  const std::size_t machines = division[0].size();
  std::vector<double> wanted;
  wanted.reserve(needs.size());
  for (std::size_t m = 0; m < needs.size(); ++m) wanted.push_back(total_worth(needs[m]) * weights[m]);
  const auto shortfall = [&](std::size_t m) {
    double seats = 0;
    for (std::size_t i = 0; i < machines; ++i) {
      const bool is_new = !needs[m].current.empty() && needs[m].current[i].time == 0;
      seats += division[m][i].time == 0 ? 0 : (is_new ? 2 : 1) - division[m][i].time;
    }
    const double cost = 1 + kSeatCost * seats / static_cast<double>(machines);
    return std::pow(cost * wanted[m] / needs[m].throughput(division[m]), kSharpness);
  };
  const auto score_of = [](const std::vector<double>& all) {
    return -std::log(std::reduce(all.begin(), all.end())) / kSharpness;
  };
  std::vector<double> shortfalls;
  shortfalls.reserve(needs.size());
  for (std::size_t m = 0; m < needs.size(); ++m) shortfalls.push_back(shortfall(m));
  double score = score_of(shortfalls);
  if (needs.size() < 2 || !std::isfinite(score)) return division;

  Random random(0);
  const auto give = [&](std::size_t from, std::size_t to) {
    std::size_t i = random.below(machines);
    while (division[from][i].time == 0 && random.below(2 * machines) > 0) i = random.below(machines);
    if (needs[to].batch_s[i].empty()) return;
    Allotment& source = division[from][i];
    const int parts = source.time * slices_for(needs) >= 2 && random.below(4) == 0 ? 2 : 1;
    const Allotment gift{source.time / parts, source.memory_bytes / parts};
    source = {source.time - gift.time, source.memory_bytes - gift.memory_bytes};
    division[to][i] = {division[to][i].time + gift.time, division[to][i].memory_bytes + gift.memory_bytes};
  };
  std::pair best(score, division);
  // The coordinator waits for this, so a large pool gets fewer steps.
  const auto steps = static_cast<long>(std::min(150 * machines, 100'000 / machines));
  const Deadline never(1e12);
  for (Cooling cooling(steps, 0.03, 0.002, never); cooling.step();) {
    const std::size_t a = random.below(needs.size());
    const std::size_t b = (a + 1 + random.below(needs.size() - 1)) % needs.size();
    auto before = std::tuple(division[a], division[b], shortfalls[a], shortfalls[b]);
    give(a, b);
    for (auto returns = random.below(4); returns > 0; --returns) give(b, a);
    shortfalls[a] = shortfall(a);
    shortfalls[b] = shortfall(b);
    if (const double trial = score_of(shortfalls); cooling.accepts(trial - score, random)) {
      score = trial;
      if (score > best.first) best = {score, division};
    } else {
      std::tie(division[a], division[b], shortfalls[a], shortfalls[b]) = std::move(before);
    }
  }
  return best.second;
}

bool still_stands(const std::vector<std::uint64_t>& memory, const std::vector<Need>& needs) {
  if (std::ranges::any_of(needs, [](const Need& need) { return need.current.empty(); })) return false;
  for (std::size_t i = 0; i < memory.size(); ++i) {
    Allotment sum;
    for (const Need& need : needs)
      sum = {sum.time + need.current[i].time, sum.memory_bytes + need.current[i].memory_bytes};
    if (sum.memory_bytes > memory[i] || sum.time < 0.99) return false;
  }
  return true;
}

}  // namespace

Division divide(const std::vector<std::uint64_t>& memory, const std::vector<Need>& needs, bool anneals) {
  const std::vector<double> weights = weights_of(needs);
  Division fresh = divide_time(memory.size(), needs, weights);
  for (std::vector<Allotment>& own : fresh) {
    for (std::size_t i = 0; i < memory.size(); ++i)
      own[i].memory_bytes = memory[i] / slices_for(needs) * std::lround(own[i].time * slices_for(needs));
  }
  for (std::size_t m = 0; m < needs.size(); ++m) make_room(m, needs, fresh);
  const auto beats = [&](const Division& one, const Division& other, double factor) {
    const auto [fitting, served] = merit(needs, weights, other);
    return merit(needs, weights, one) >= std::pair(fitting, factor * served);
  };
  if (Division traded = anneals ? trade(needs, weights, fresh) : fresh; beats(traded, fresh, kWorthTrading))
    fresh = std::move(traded);
  if (!still_stands(memory, needs)) return fresh;
  Division current;
  for (const Need& need : needs) current.push_back(need.current);
  return beats(current, fresh, kWorthKeeping) ? current : fresh;
}

Problem allotted(Problem problem, const std::vector<Allotment>& allotments) {
  for (int i = 0; i < problem.cluster.size(); ++i) {
    cluster::Machine& machine = problem.cluster.machine(i);
    const auto [time, bytes] = allotments[i];
    machine.memory_bytes =
        std::clamp<std::uint64_t>(bytes, 1, std::max<std::uint64_t>(1, machine.memory_bytes));
    machine.host.memory_bytes =
        static_cast<std::uint64_t>(time * static_cast<double>(machine.host.memory_bytes));
    if (time == 0) machine.max_layers = 0;
    if (time == 0 || time >= 1 || !machine.profile) continue;
    machine.may_group = false;  // Partners in a group would wait for the other models' batches.
    machine.profile = std::make_shared<cluster::Profile>(cluster::slowed(*machine.profile, 1 / time));
  }
  return problem;
}

}  // namespace millrace::plan
