#pragma once

#include <algorithm>
#include <array>
#include <deque>
#include <vector>

#include "cluster/stage_costs.h"
#include "plan/problem.h"

namespace millrace::plan {

// A batch of so many decode passes, with the prefill chunk that keeps prompts and outputs in step.
Load steady_load(const Workload& workload, int decodes);

// What one machine does with one range of layers, under the problem's workload.
struct StageCost {
  // The capacity of the machine's arc in the flow graph, in tokens a second. 0 means it may not hold the
  // range.
  double capacity = 0;
  // How many requests fit in the machine's KV. 0 means the range does not fit, or costs are unknown.
  double kv_requests = 0;
  double max_batch = 0;
  double single_token_s = 0;  // One stream's decode pass, plus that token's share of the prompt.
  double single_decode_s = 0;
  // The share of the stage's time that varies from batch to batch. Only decodes use the output head, and
  // their share of a batch rises and falls as prompts come and go. A stage that is mostly head is then too
  // slow half the time, and idle the rest.
  double swing = 0;
  cluster::LayersCost layers;
  const cluster::BatchCost* batches = nullptr;  // Indexed by the number of decode passes in the batch.
  const double* once_s = nullptr;

  // The time of a steady_load().
  [[nodiscard]] double seconds(double decodes) const {
    const auto at = [&](int whole) { return layers.seconds(batches[whole]) + once_s[whole]; };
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
  // The cost of `count` layers in a uniform model, where only their number and whether they include the first
  // or the last layer matter.
  [[nodiscard]] const StageCost& stage(int machine, int count, bool first, bool last) const {
    const int begin = first ? 0 : last ? layers() - count : 1;
    const bool possible =
        begin + count <= layers() && (begin == 0) == first && (begin + count == layers()) == last;
    return possible && begin >= 0 ? stage(machine, {begin, begin + count}) : impossible_;
  }
  // The machine's capacity with `count` layers, at the place in the model where that capacity is highest.
  [[nodiscard]] double best_capacity(int machine, int count) const {
    return kinds_[kind_of_[machine]].best_capacities[count];
  }
  [[nodiscard]] int max_layers(int machine) const { return kinds_[kind_of_[machine]].max_layers; }

  // The link's capacity in tokens a second, prompt and decode together, when the model is cut before layer
  // `cut`. A `cut` of 0 stands for a cut of the usual width.
  [[nodiscard]] double link_capacity(int from, int to, int cut = 0) const {
    const bool ids_only = from == cluster::kCoordinator || to == cluster::kCoordinator;
    return problem_.cluster.link(from, to).bytes_per_s / (ids_only ? kTokenBytes : token_bytes_[cut]);
  }
  // Prompt and decode tokens for each decode token.
  [[nodiscard]] double tokens_per_decode() const { return tokens_per_decode_; }

 private:
  static constexpr double kTokenBytes = 2;

  // The cost tables that all machines of one kind share.
  struct Kind {
    std::vector<cluster::BatchCost> batches;
    std::array<std::vector<double>, 4> once_s;  // The seconds paid once for each batch, indexed by ends_of().
    std::vector<std::vector<StageCost>> stages;  // Indexed by row_of(), then by the number of layers.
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
  std::vector<double> token_bytes_;  // The bytes of one token's activations, indexed by cut.
  StageCost impossible_;
  double tokens_per_decode_;
  std::deque<Kind> kinds_;
  std::vector<int> kind_of_;
};

}  // namespace millrace::plan
