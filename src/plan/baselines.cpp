#include <algorithm>
#include <map>
#include <utility>

#include "base/random.h"
#include "plan/fit.h"
#include "plan/flow_graph.h"
#include "plan/methods.h"

// The placements that the Helix paper compares itself with.
namespace millrace::plan {
namespace {

class Baselines {
 public:
  // `weight_share` is the share of a machine's memory that weights may fill. Helix uses one half.
  Baselines(const Costs& costs, std::uint64_t seed, double weight_share)
      : costs_(costs), total_(costs.layers()), layout_(costs.machines()), most_(costs.machines()) {
    const Problem& problem = costs.problem();
    for (int i = 0; i < costs.machines(); ++i) {
      int& most = most_[i] = costs.max_layers(i);
      if (limited_by_memory(problem, i)) {
        const double fitting = weight_share * problem.cluster.machine(i).memory_bytes * total_ /
                               problem.model.totals({0, total_}).weight_bytes;
        most = static_cast<int>(std::min<double>(most, std::max(fitting, 1.0)));
      }
      while (most > 0 && !(holds(i, {0, most}) && holds(i, {total_ - most, total_}))) --most;
      if (most > 0) shuffled_.push_back(i);
    }
    Random random(seed);
    for (std::size_t i = shuffled_.size(); i > 1; --i)
      std::swap(shuffled_[i - 1], shuffled_[random.below(i)]);
  }

  // Each machine in turn takes as many layers as it can, where the model is least served so far.
  Layout petals() {
    std::vector<double> served(total_);
    for (const int machine : shuffled_) {
      std::vector<double> weakest;
      LayerRange& range = layout_[machine].layers;
      for (int begin = 0; begin + most_[machine] <= total_; ++begin) {
        std::vector<double> window(served.begin() + begin, served.begin() + begin + most_[machine]);
        std::ranges::sort(window);
        if (begin > 0 && window >= weakest) continue;
        weakest = window;
        range = {begin, begin + most_[machine]};
      }
      for (int layer = range.begin; layer < range.end; ++layer)
        served[layer] += costs_.stage(machine, range).capacity;
    }
    return layout_;
  }

  // Equal stages that the smallest machine can hold; each machine, fastest first, joins the slowest stage.
  Layout swarm() {
    if (shuffled_.empty()) return layout_;
    const int smallest = most_[std::ranges::min(shuffled_, {}, [&](int i) { return most_[i]; })];
    int stages = (total_ + smallest - 1) / smallest;
    for (int even = stages; even <= std::min<int>(std::ssize(shuffled_), stages * 5 / 4); ++even) {
      if (total_ % even != 0) continue;
      stages = even;
      break;
    }
    std::ranges::sort(shuffled_, std::greater{},
                      [&](int i) { return std::pair(costs_.best_capacity(i, total_ / stages), i); });
    std::vector<double> served(stages);
    for (const int machine : shuffled_) {
      const int stage = static_cast<int>(std::ranges::min_element(served) - served.begin());
      layout_[machine].layers = {stage * total_ / stages, (stage + 1) * total_ / stages};
      served[stage] += costs_.stage(machine, layout_[machine].layers).capacity;
    }
    return layout_;
  }

  // Chains of full machines, the strongest kinds first.
  Layout homogeneous() {
    std::ranges::stable_sort(shuffled_, std::greater{},
                             [&](int i) { return most_[i] * costs_.best_capacity(i, most_[i]); });
    Layout draft = layout_;
    int begin = 0;
    for (const int machine : shuffled_) {
      draft[machine] = {{begin, std::min(begin + most_[machine], total_)}, pipelines_};
      begin = draft[machine].layers.end % total_;
      if (begin > 0) continue;
      layout_ = draft;
      ++pipelines_;
    }
    return layout_;
  }

  // Makes one chain for each kind of machine that can hold the model. With `plus`, the other machines form
  // one more chain.
  Layout separate(bool plus) {
    std::ranges::sort(shuffled_);
    std::map<int, std::vector<int>> kinds;
    for (const int machine : shuffled_) kinds[costs_.kind(machine)].push_back(machine);
    std::vector<int> others;
    for (const auto& [kind, machines] : kinds) {
      if (!chain_evenly(machines)) others.insert(others.end(), machines.begin(), machines.end());
    }
    if (plus) chain_evenly(others);
    return layout_;
  }

 private:
  [[nodiscard]] bool holds(int machine, LayerRange range) const {
    return costs_.stage(machine, range).capacity > 0;
  }

  bool chain_evenly(const std::vector<int>& machines) {
    std::vector<int> counts(machines.size());
    for (int left = total_, before = 0; left > 0;) {
      if (std::exchange(before, left) == left) return false;
      for (std::size_t i = 0; i < machines.size() && left > 0; ++i) {
        if (counts[i] == most_[machines[i]]) continue;
        ++counts[i];
        --left;
      }
    }
    LayerRange range;
    for (std::size_t i = 0; i < machines.size() && counts[i] > 0; ++i) {
      range = {range.end, range.end + counts[i]};
      layout_[machines[i]] = {range, pipelines_};
    }
    ++pipelines_;
    return true;
  }

  const Costs& costs_;
  int total_;
  Layout layout_;
  std::vector<int> most_;
  std::vector<int> shuffled_;  // The machines that can hold a layer.
  int pipelines_ = 0;
};

}  // namespace

Layout baseline_layout(const Costs& costs, const Options& options) {
  const Method method = options.method;
  // As in the paper, separate pipelines may fill their machines; the others do so only if they must.
  if (method == Method::kSeparate || method == Method::kSeparatePlus) {
    return Baselines(costs, options.seed, 1).separate(method == Method::kSeparatePlus);
  }
  Layout layout;
  for (const double weight_share : {0.5, 0.75, 1.0}) {
    Baselines baselines(costs, options.seed, weight_share);
    layout = method == Method::kPetals  ? baselines.petals()
             : method == Method::kSwarm ? baselines.swarm()
                                        : baselines.homogeneous();
    if (FlowGraph(costs, layout, true).max_flow() > 0) break;
  }
  return layout;
}

}  // namespace millrace::plan
