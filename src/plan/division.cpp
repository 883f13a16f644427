#include "plan/division.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace millrace::plan {
namespace {

using Division = std::vector<std::vector<Allotment>>;

constexpr int kSlicesOfMachine = 8;
constexpr double kUsualBatch = 32;
constexpr double kLeastWeight = 0.05;  // A model that is idle now must be able to answer.
// By these factors a model prefers a machine of which it has a part, or had one, and one that is untouched.
constexpr double kWholeMachineBonus = 1.3;
constexpr double kStayingBonus = 1.1;
constexpr double kWorthKeeping = 0.8;

double total_worth(const Need& need) {
  return std::max(1e-12, std::reduce(need.worth.begin(), need.worth.end()));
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

double part_of_pool(const Need& need, const std::vector<Allotment>& own) {
  double worth = 0;
  for (std::size_t i = 0; i < own.size(); ++i) worth += own[i].time * need.worth[i];
  return worth / total_worth(need);
}

double usable_bytes(const Need& need, const std::vector<Allotment>& own) {
  double bytes = 0;
  for (const Allotment& part : own)
    bytes += static_cast<double>(part.memory_bytes - std::min(part.memory_bytes, need.wasted_bytes));
  return bytes;
}

double spare_bytes(const Need& need, const std::vector<Allotment>& own) {
  return usable_bytes(need, own) - static_cast<double>(need.least_bytes);
}

// Slice by slice, the model that is furthest behind takes from the machine where its advantage is greatest.
Division divide_time(std::size_t machines, const std::vector<Need>& needs,
                     const std::vector<double>& weights) {
  std::vector<std::vector<double>> value;
  std::vector<double> price(machines);
  for (std::size_t m = 0; m < needs.size(); ++m) {
    value.push_back(needs[m].worth);
    const double total = total_worth(needs[m]);
    for (std::size_t i = 0; i < machines; ++i) price[i] += weights[m] * (value[m][i] /= total);
  }
  Division division(needs.size(), std::vector<Allotment>(machines));
  std::vector<int> left(machines, kSlicesOfMachine);
  for (std::vector<double> progress(needs.size()); std::isfinite(std::ranges::min(progress));) {
    const auto m = static_cast<std::size_t>(std::ranges::min_element(progress) - progress.begin());
    std::size_t best = machines;
    double best_appeal = 0;
    for (std::size_t i = 0; i < machines; ++i) {
      if (left[i] == 0 || value[m][i] == 0) continue;
      const bool stays = !needs[m].current.empty() && needs[m].current[i].time > 0;
      const double bonus = division[m][i].time > 0       ? kWholeMachineBonus
                           : left[i] == kSlicesOfMachine ? 1
                                                         : 1 / kWholeMachineBonus;
      const double appeal = value[m][i] / price[i] * bonus * (stays ? kStayingBonus : 1);
      if (appeal > best_appeal) std::tie(best, best_appeal) = std::tie(i, appeal);
    }
    if (best == machines) {
      progress[m] = INFINITY;
      continue;
    }
    --left[best];
    division[m][best].time += 1.0 / kSlicesOfMachine;
    progress[m] += value[m][best] / kSlicesOfMachine / weights[m];
  }
  return division;
}

// Moves memory to the model until it fits: on its own machines first, and what others can spare before what
// later models need.
void make_room(std::size_t m, const std::vector<Need>& needs, Division& division) {
  std::vector<Allotment>& own = division[m];
  for (const bool only_spare : {true, false}) {
    std::vector<std::pair<std::size_t, std::size_t>> sources;
    for (std::size_t other = only_spare ? 0 : m + 1; other < needs.size(); ++other) {
      for (std::size_t i = 0; i < own.size() && other != m; ++i) {
        if (needs[m].worth[i] > 0 && division[other][i].memory_bytes > 0) sources.emplace_back(other, i);
      }
    }
    std::ranges::stable_sort(sources, std::greater{}, [&](const auto& source) {
      return std::pair(own[source.second].memory_bytes > 0,
                       division[source.first][source.second].memory_bytes);
    });
    for (const auto& [other, i] : sources) {
      const double short_bytes = -spare_bytes(needs[m], own);
      if (short_bytes <= 0) return;
      Allotment& theirs = division[other][i];
      const auto waste =
          static_cast<double>(needs[m].wasted_bytes - std::min(needs[m].wasted_bytes, own[i].memory_bytes));
      const double bytes = std::min({short_bytes + waste + 1, static_cast<double>(theirs.memory_bytes),
                                     only_spare ? spare_bytes(needs[other], division[other]) : INFINITY});
      if (bytes <= waste) continue;
      theirs.memory_bytes -= static_cast<std::uint64_t>(bytes);
      own[i].memory_bytes += static_cast<std::uint64_t>(bytes);
      // It cannot hold layers there without some of the time.
      const double time = own[i].time > 0 ? 0 : std::min(1.0 / kSlicesOfMachine, theirs.time / 2);
      own[i].time += time;
      theirs.time -= time;
    }
  }
}

// The models that fit, and then how well the worst of them is served.
std::pair<int, double> merit(const std::vector<Need>& needs, const std::vector<double>& weights,
                             const Division& division) {
  std::pair<int, double> merit(0, INFINITY);
  for (std::size_t m = 0; m < needs.size(); ++m) {
    if (spare_bytes(needs[m], division[m]) < 0) continue;
    merit = {merit.first + 1, std::min(merit.second, part_of_pool(needs[m], division[m]) / weights[m])};
  }
  return merit;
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

Need need_of(const Problem& problem) {
  const cluster::Footprint& model = problem.model;
  const LayerRange all{0, model.layers};
  Need need{.least_bytes = bytes_needed(problem, all)};
  // Up to a layer goes unused, and a machine at either end holds the embedding or the head again.
  need.wasted_bytes =
      need.least_bytes / model.layers + (model.weight_bytes(all) - model.totals(all).weight_bytes) / 2;
  const auto [prompt, output, resident] = problem.workload;
  for (const cluster::Machine& machine : problem.cluster.machines()) {
    const cluster::Profile* profile = machine.profile.get();
    double request_s = 0;
    if (profile != nullptr) {
      const double decode_s = profile->decode.at(kUsualBatch) / kUsualBatch +
                              profile->context_s_per_token * problem.workload.resident();
      request_s = model.layers * (profile->prompt.at(prompt) + output * decode_s) +
                  output * profile->head.at(kUsualBatch) / kUsualBatch;
    }
    need.worth.push_back(request_s > 0 ? (prompt + output) / request_s : 0);
  }
  return need;
}

Division divide(const std::vector<std::uint64_t>& memory, const std::vector<Need>& needs) {
  const std::vector<double> weights = weights_of(needs);
  Division fresh = divide_time(memory.size(), needs, weights);
  for (std::vector<Allotment>& own : fresh) {
    for (std::size_t i = 0; i < memory.size(); ++i)
      own[i].memory_bytes = memory[i] / kSlicesOfMachine * std::lround(own[i].time * kSlicesOfMachine);
  }
  for (std::size_t m = 0; m < needs.size(); ++m) make_room(m, needs, fresh);
  if (!still_stands(memory, needs)) return fresh;
  Division current;
  for (const Need& need : needs) current.push_back(need.current);
  const auto [fitting, served] = merit(needs, weights, fresh);
  return merit(needs, weights, current) >= std::pair(fitting, kWorthKeeping * served) ? current : fresh;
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
    machine.may_group = false;  // Its partners would wait for the other models' batches.
    machine.profile = std::make_shared<cluster::Profile>(cluster::slowed(*machine.profile, 1 / time));
  }
  return problem;
}

}  // namespace millrace::plan
