#include "plan/flow_beam.h"

#include <algorithm>
#include <unordered_set>

namespace millrace::plan {
namespace {

constexpr double kMostExpansions = 3e7;
// How much waste a partial order is forgiven for its progress. At 1, waste in step with progress counts as
// none.
constexpr double kCreditForProgress = 1.5;

struct Waiting {
  int layer;
  double amount;
};

struct Partial {
  std::vector<int> left;         // The number of unused machines of each kind.
  std::vector<Waiting> waiting;  // By layer.
  double wasted = 0;
  double covered = 0;
};

struct Step {
  int parent;
  int kind;
  int layers;
  double rank;
};

class Beam {
 public:
  Beam(const Costs& costs, double target, bool overlap) : costs_(costs), target_(target), overlap_(overlap) {
    for (int i = 0; i < costs.machines(); ++i) {
      if (costs.kind(i) == std::ssize(kinds_)) {
        const int count = best_layer_count(costs, i, target);
        kinds_.push_back({{}, count * std::min(costs.best_capacity(i, count), target)});
        choices_ += costs.max_layers(i);
      }
      kinds_[costs.kind(i)].machines.push_back(i);
      spare_area_ += kinds_[costs.kind(i)].area;
    }
    spare_area_ -= costs.layers() * target * (1 - 1e-9);
  }

  Genome run(int widest, const Deadline& deadline) {
    const auto width = static_cast<std::size_t>(
        std::clamp(kMostExpansions / choices_ / costs_.machines(), 1.0, 1.0 * widest));
    std::vector<Partial> partials(1, {.waiting = {{0, target_}}});
    for (const Kind& kind : kinds_) partials[0].left.push_back(static_cast<int>(kind.machines.size()));
    while (!partials.empty() && !deadline.passed()) {
      std::vector<Partial> next;
      std::unordered_set<std::uint64_t> seen;
      history_.emplace_back();
      for (const Step& step : best_steps(partials, 8 * width)) {
        Partial partial = after(partials[step.parent], step);
        if (!seen.insert(fingerprint(partial)).second) continue;
        history_.back().push_back(step);
        if (partial.waiting.empty()) return last_genome();
        next.push_back(std::move(partial));
        if (next.size() == width) break;
      }
      partials = std::move(next);
    }
    return {};
  }

 private:
  struct Kind {
    std::vector<int> machines;
    double area;
  };

  // Calls take(index, amount) for the flow that the step's machine takes on, and returns the area that it
  // covers.
  template <typename Take>
  [[nodiscard]] double carry(const Partial& partial, const Step& step, Take take) const {
    const LayerRange range{partial.waiting[0].layer, partial.waiting[0].layer + step.layers};
    double room = costs_.stage(kinds_[step.kind].machines[0], range).capacity;
    double area = 0;
    for (std::size_t i = 0;
         i < (overlap_ ? partial.waiting.size() : 1) && room > 0 && partial.waiting[i].layer < range.end;
         ++i) {
      const double amount = std::min(room, partial.waiting[i].amount);
      take(i, amount);
      room -= amount;
      area += amount * (range.end - partial.waiting[i].layer);
    }
    return area;
  }

  [[nodiscard]] std::vector<Step> best_steps(const std::vector<Partial>& partials, std::size_t count) const {
    const double credit = kCreditForProgress * spare_area_ / (costs_.layers() * target_);
    std::vector<Step> steps;
    for (int parent = 0; parent < std::ssize(partials); ++parent) {
      const Partial& partial = partials[parent];
      for (int kind = 0; kind < std::ssize(kinds_); ++kind) {
        const int most =
            std::min(costs_.max_layers(kinds_[kind].machines[0]), costs_.layers() - partial.waiting[0].layer);
        for (int layers = 1; layers <= most && partial.left[kind] > 0; ++layers) {
          const double area = carry(partial, {parent, kind, layers, 0}, [](std::size_t, double) {});
          const double wasted = partial.wasted + kinds_[kind].area - area;
          if (area > 0 && wasted <= spare_area_)
            steps.push_back({parent, kind, layers, wasted - credit * (partial.covered + area)});
        }
      }
    }
    if (steps.size() > count) {
      std::ranges::nth_element(steps, steps.begin() + count, {}, &Step::rank);
      steps.resize(count);
    }
    std::ranges::sort(steps, {}, &Step::rank);
    return steps;
  }

  [[nodiscard]] Partial after(const Partial& before, const Step& step) const {
    Partial partial = before;
    Waiting carried{before.waiting[0].layer + step.layers, 0};
    const double area = carry(before, step, [&](std::size_t index, double amount) {
      partial.waiting[index].amount -= amount;
      carried.amount += amount;
    });
    partial.covered += area;
    partial.wasted += kinds_[step.kind].area - area;
    --partial.left[step.kind];
    std::erase_if(partial.waiting, [&](const Waiting& flow) { return flow.amount <= target_ * 1e-9; });
    const auto place = std::ranges::lower_bound(partial.waiting, carried.layer, {}, &Waiting::layer);
    if (place != partial.waiting.end() && place->layer == carried.layer) {
      place->amount += carried.amount;
    } else if (carried.layer < costs_.layers()) {
      partial.waiting.insert(place, carried);
    }
    return partial;
  }

  // Orders that cover the same area with the same machines are as good as one.
  [[nodiscard]] std::uint64_t fingerprint(const Partial& partial) const {
    auto hash = mix(static_cast<std::uint64_t>(partial.covered / target_ * 1e4));
    for (const int count : partial.left) hash = mix(hash + count + 1);
    return hash;
  }

  // The genome ends with the machines that the order does not need.
  Genome last_genome() {
    Genome genome;
    int index = static_cast<int>(history_.back().size()) - 1;
    for (auto level = history_.rbegin(); level != history_.rend(); ++level) {
      const Step& step = (*level)[index];
      genome.push_back({kinds_[step.kind].machines.back(), step.layers});
      kinds_[step.kind].machines.pop_back();
      index = step.parent;
    }
    std::ranges::reverse(genome);
    for (const Kind& kind : kinds_) {
      for (const int machine : kind.machines)
        genome.push_back({machine, best_layer_count(costs_, machine, target_)});
    }
    return genome;
  }

  const Costs& costs_;
  double target_;
  bool overlap_;
  std::vector<Kind> kinds_;
  double spare_area_ = 0;
  int choices_ = 1;
  std::vector<std::vector<Step>> history_;  // The step that made each partial order, by its length.
};

}  // namespace

int best_layer_count(const Costs& costs, int machine, double target) {
  const auto area = [&](int count) { return count * std::min(costs.best_capacity(machine, count), target); };
  int best = 0;
  for (int count = 1; count <= costs.max_layers(machine); ++count)
    best = area(count) > area(best) ? count : best;
  return best;
}

Genome pack_by_beam(const Costs& costs, double target, bool overlap, int width, const Deadline& deadline) {
  return Beam(costs, target, overlap).run(width, deadline);
}

}  // namespace millrace::plan
