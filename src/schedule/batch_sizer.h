#pragma once

#include <compare>
#include <map>
#include <memory>
#include <vector>

#include "schedule/network.h"

namespace millrace::schedule {

// What a pipeline is being asked to do.
struct Demand {
  int decodes = 0;   // Sequences past their prompt,
  int context = 0;   // and their mean length.
  int position = 0;  // How far the prompt that is being fed has come.

  auto operator<=>(const Demand&) const = default;
};

// How to cut a pipeline's work into batches.
struct BatchSizes {
  int window = 4;              // Batches in flight.
  int slice_tokens = 64;       // Prompt tokens in each.
  double decode_slack = 1;     // A batch may hold this many times its even share of decodes at no real cost.
  double loop_s = 1;           // The time from one token of a stream to its next.
  double draft_cost = 1;       // The share by which one more draft on every stream lengthens the loop.
  int depth = 1;               // Passes of one stream that the pipeline has time for at once.
  double decode_cost = 0;      // The same for one more stream in a batch.
  bool loose = false;          // Each stream travels alone, and two that wait for a stage may run together.
  std::vector<int> allowance;  // By Resource::index: the prompt tokens of one batch that it has time for.
};

// Sizes batches from a model of the pipeline. Work that goes round in n equal batches takes as long as one
// batch's trip, which shrinks as n grows, or as the busiest resource needs for all n, which grows because
// each run has a fixed cost. The best n is where the two meet: about the number of stages, and more on slow
// links.
//
// Answers are remembered by rounded demand, so the steady cost does not depend on the number of stages.
class BatchSizer {
 public:
  explicit BatchSizer(const Pipeline& pipeline);

  [[nodiscard]] const BatchLimits& limits() const { return limits_; }

  // For the decodes together with `prompt_tokens` in each loop.
  std::shared_ptr<const BatchSizes> sizes(Demand demand, double prompt_tokens);
  // The prompt tokens in each loop that make it `stretch` times as long as it is with the decodes alone.
  double prompt_budget(Demand demand, double stretch);
  // The fewest that give a prompt nearly the speed that it has alone, within `most_stretch`.
  double hurried_budget(Demand demand, double most_stretch);
  // What a prompt's token takes while nothing decodes.
  double lone_token_s(int position);
  // With slices so large that a still larger one would cost each token about the same. Null if a small one
  // does.
  std::shared_ptr<const BatchSizes> large_slice_sizes(Demand demand);
  // For `prompt_tokens` in all, while nothing decodes.
  std::shared_ptr<const BatchSizes> prefill_sizes(int position, double prompt_tokens);

 private:
  struct Batch {
    Demand demand;
    double decodes = 0;
    double prompt_tokens = 0;
    double drafts = 0;
  };
  struct Times {
    double trip_s = 0;
    double busiest_s = 0;
  };
  struct Cut {
    int window = 1;
    double loop_s = 0;
  };

  static Batch part(Demand demand, double prompt_tokens, int window);
  static double run_s(const Node& node, const Batch& batch, double share);
  [[nodiscard]] Times times(const Batch& batch) const;
  [[nodiscard]] double loop_s(const Batch& batch, int window) const;
  [[nodiscard]] Cut best_cut(Demand demand, double prompt_tokens) const;
  [[nodiscard]] bool has_experts(Batch batch) const;
  [[nodiscard]] std::vector<int> allowance(const Batch& batch) const;

  const Pipeline* pipeline_;
  BatchLimits limits_;
  int largest_slice_;
  std::map<std::pair<Demand, int>, std::shared_ptr<const BatchSizes>> sizes_;
  std::map<std::pair<Demand, int>, double> budgets_;
  std::map<Demand, double> hurried_budgets_;
  std::map<int, double> lone_tokens_s_;
  std::map<Demand, std::shared_ptr<const BatchSizes>> large_slice_paces_;
};

}  // namespace millrace::schedule
