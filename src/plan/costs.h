#pragma once

#include <algorithm>
#include <array>
#include <deque>
#include <vector>

#include "plan/problem.h"

namespace millrace::plan {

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
  int layers = 0;
  const double* layer_s = nullptr;  // Both by decode passes in the batch.
  const double* once_s = nullptr;

  // A batch of decode passes, with the slice of a prompt that keeps prompts and outputs in step.
  [[nodiscard]] double seconds(double decodes) const {
    const int below = static_cast<int>(std::min(decodes, max_batch - 1));
    const double low = layers * layer_s[below] + once_s[below];
    return low + (layers * layer_s[below + 1] + once_s[below + 1] - low) * (decodes - below);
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

  [[nodiscard]] const StageCost& stage(int machine, int layers, bool first, bool last) const {
    return kinds_[kind_of_[machine]].stages[(first ? 1 : 0) + (last ? 2 : 0)][layers];
  }
  [[nodiscard]] const StageCost& stage(int machine, LayerRange range) const {
    return stage(machine, range.size(), range.begin == 0, range.end == layers());
  }
  // Its capacity with this many layers, where in the model that is highest.
  [[nodiscard]] double best_capacity(int machine, int count) const;
  [[nodiscard]] int max_layers(int machine) const { return kinds_[kind_of_[machine]].max_layers; }

  // Tokens a second, prompt and decode together.
  [[nodiscard]] double link_capacity(int from, int to) const {
    const bool ids_only = from == cluster::kCoordinator || to == cluster::kCoordinator;
    return problem_.cluster.link(from, to).bytes_per_s / (ids_only ? kTokenBytes : token_bytes_);
  }
  // Prompt and decode tokens for each decode token.
  [[nodiscard]] double tokens_per_decode() const { return tokens_per_decode_; }

 private:
  static constexpr double kTokenBytes = 2;

  struct Kind {
    std::vector<double> layer_s;
    std::array<std::vector<double>, 4> once_s;  // By the ends of the model that it holds.
    std::array<std::vector<StageCost>, 4> stages;
    int max_layers = 0;
  };

  void tabulate_batches(Kind& kind, const cluster::Profile& profile) const;
  [[nodiscard]] StageCost cost_of(const Kind& kind, int machine, int count, int ends) const;

  const Problem& problem_;
  double token_bytes_;
  double tokens_per_decode_;
  std::deque<Kind> kinds_;
  std::vector<int> kind_of_;
};

}  // namespace millrace::plan
