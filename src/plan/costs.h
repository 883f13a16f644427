#pragma once

#include <algorithm>
#include <array>
#include <deque>
#include <vector>

#include "plan/problem.h"

namespace millrace::plan {

struct BatchCost {
  double layer_s = 0;
  double context_s = 0;
  double host_expert_s = 0;
};

// What one machine does with one range of layers, under the problem's workload.
struct StageCost {
  double capacity = 0;  // Its arc in the flow graph, in tokens a second. 0: it may not hold the range.
  double kv_requests =
      0;  // The requests that fit in its KV. 0: the range does not fit, or costs are unknown.
  double max_batch = 0;
  double single_token_s = 0;  // One stream's decode pass, plus that token's share of the prompt.
  double single_decode_s = 0;
  // Only decodes use the head, and their share of a batch rises and falls as prompts come and go. A stage
  // that is mostly head is then too slow half the time, and idle the rest. This is the share of its time that
  // varies so.
  double swing = 0;
  // A batch's time has a part that is paid once, and one for each unit of these three.
  double work = 0;
  double attention = 0;
  double host_expert_bytes = 0;
  const BatchCost* batches = nullptr;  // By decode passes.
  const double* once_s = nullptr;

  // A batch of decode passes, with the slice of a prompt that keeps prompts and outputs in step.
  [[nodiscard]] double seconds(double decodes) const {
    const auto at = [&](int whole) {
      const BatchCost& batch = batches[whole];
      return work * batch.layer_s + attention * batch.context_s + host_expert_bytes * batch.host_expert_s +
             once_s[whole];
    };
    const int below = static_cast<int>(std::min(decodes, max_batch - 1));
    const double low = at(below);
    return low + (at(below + 1) - low) * (decodes - below);
  }
};

// A problem's costs as tables, for searches that look them up millions of times. It refers to the problem.
class Costs {
 public:
  explicit Costs(const Problem& problem);
  Costs(const Costs&) = delete;
  Costs& operator=(const Costs&) = delete;

  [[nodiscard]] const Problem& problem() const { return problem_; }
  [[nodiscard]] int machines() const { return problem_.cluster.size(); }
  [[nodiscard]] int layers() const { return problem_.model.layers; }
  // Machines of one kind differ only in their links.
  [[nodiscard]] int kind(int machine) const { return kind_of_[machine]; }

  // `range` lies within the model.
  [[nodiscard]] const StageCost& stage(int machine, LayerRange range) const {
    const std::vector<StageCost>& row = kinds_[kind_of_[machine]].stages[row_of(range)];
    return range.size() < std::ssize(row) ? row[range.size()] : impossible_;
  }
  // In a uniform model, where only these matter.
  [[nodiscard]] const StageCost& stage(int machine, int count, bool first, bool last) const {
    const int begin = first ? 0 : last ? layers() - count : 1;
    const bool possible =
        begin + count <= layers() && (begin == 0) == first && (begin + count == layers()) == last;
    return possible && begin >= 0 ? stage(machine, {begin, begin + count}) : impossible_;
  }
  // Its capacity with this many layers, where in the model that is highest.
  [[nodiscard]] double best_capacity(int machine, int count) const {
    return kinds_[kind_of_[machine]].best_capacities[count];
  }
  [[nodiscard]] int max_layers(int machine) const { return kinds_[kind_of_[machine]].max_layers; }

  // Tokens a second, prompt and decode together, where the model is cut before layer `cut`; 0 is a usual
  // place.
  [[nodiscard]] double link_capacity(int from, int to, int cut = 0) const {
    const bool ids_only = from == cluster::kCoordinator || to == cluster::kCoordinator;
    return problem_.cluster.link(from, to).bytes_per_s / (ids_only ? kTokenBytes : token_bytes_[cut]);
  }
  // Prompt and decode tokens for each decode token.
  [[nodiscard]] double tokens_per_decode() const { return tokens_per_decode_; }

 private:
  static constexpr double kTokenBytes = 2;

  struct Kind {
    std::vector<BatchCost> batches;
    std::array<std::vector<double>, 4> once_s;   // By the ends of the model that it holds.
    std::vector<std::vector<StageCost>> stages;  // By row_of(), then by size.
    std::vector<double> best_capacities;
    int max_layers = 0;
  };

  [[nodiscard]] int ends_of(LayerRange range) const {
    return (range.begin == 0 ? 1 : 0) + (range.end == layers() ? 2 : 0);
  }
  [[nodiscard]] int row_of(LayerRange range) const {
    return problem_.model.is_uniform() ? ends_of(range) : range.begin;
  }
  void tabulate_batches(Kind& kind, const cluster::Machine& machine) const;
  void tabulate_stages(Kind& kind, int machine) const;
  [[nodiscard]] StageCost cost_of(const Kind& kind, int machine, LayerRange range) const;

  const Problem& problem_;
  std::vector<double> token_bytes_;  // By cut.
  StageCost impossible_;
  double tokens_per_decode_;
  std::deque<Kind> kinds_;
  std::vector<int> kind_of_;
};

}  // namespace millrace::plan
