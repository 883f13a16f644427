#pragma once

#include <compare>
#include <map>
#include <memory>
#include <vector>

#include "schedule/network.h"

namespace millrace::schedule {

// What a pipeline is being asked to do.
struct Demand {
  int decodes = 0;   // The number of sequences that are past their prompt.
  int context = 0;   // The mean length of the decoding sequences, in tokens.
  int position = 0;  // The tokens already sent of the prompt that is being prefilled.

  auto operator<=>(const Demand&) const = default;
};

// How to cut a pipeline's work into batches.
struct BatchSizes {
  int batches_in_flight = 4;  // How many batches go round the pipeline at once.
  int chunk_tokens = 64;      // The prompt tokens in each batch: its prefill chunk.
  double decode_slack = 1;    // A batch may hold this many times its even share of decodes at no real cost.
  double token_gap_s = 1;     // The inter-token latency: the time from a stream's token to its next.
  // The share by which one more draft token on every stream raises the inter-token latency.
  double draft_cost = 1;
  int depth = 1;           // Passes of one stream that the pipeline has time for at once.
  double decode_cost = 0;  // The share by which one more stream in each batch raises the inter-token latency.
  bool loose = false;      // Each stream travels alone, and two that wait for a stage may run together.
  // The prompt tokens of one batch that each stage or link has time for, by Resource::index.
  std::vector<int> allowance;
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

  // The sizes for running the decodes together with `prompt_tokens` of prefill between two tokens of a
  // stream.
  std::shared_ptr<const BatchSizes> sizes(Demand demand, double prompt_tokens);
  // The prompt tokens to prefill between two tokens of a stream, so that the inter-token latency is `stretch`
  // times what it is with the decodes alone.
  double prompt_budget(Demand demand, double stretch);
  // The smallest prompt budget that gives a prompt nearly the speed that it has alone. The result is at most
  // prompt_budget(demand, most_stretch).
  double hurried_budget(Demand demand, double most_stretch);
  // The seconds for each prompt token at the pipeline's bottleneck, in the largest chunk at this position,
  // while nothing decodes.
  double lone_token_s(int position);
  // The sizes for an expert model, with prefill chunks so large that a still larger one would cost each token
  // about the same. Returns null if a small chunk is already nearly as cheap per token.
  std::shared_ptr<const BatchSizes> large_chunk_sizes(Demand demand);
  // The sizes that prefill a total of `prompt_tokens` soonest while nothing decodes.
  std::shared_ptr<const BatchSizes> prefill_sizes(int position, double prompt_tokens);

 private:
  struct Batch {
    Demand demand;
    double decodes = 0;
    double prompt_tokens = 0;
    double drafts = 0;
  };
  // One batch's time through the whole pipeline, and on its busiest stage or link.
  struct Times {
    double trip_s = 0;
    double busiest_s = 0;
  };
  // A number of batches to divide the work into, and the inter-token latency that results.
  struct Cut {
    int batches_in_flight = 1;
    double token_gap_s = 0;
  };

  static Batch part(Demand demand, double prompt_tokens, int batches_in_flight);
  static double run_s(const Node& node, const Batch& batch, double share);
  [[nodiscard]] Times times(const Batch& batch) const;
  [[nodiscard]] double token_gap_s(const Batch& batch, int batches_in_flight) const;
  [[nodiscard]] Cut best_cut(Demand demand, double prompt_tokens) const;
  [[nodiscard]] bool has_experts(Batch batch) const;
  [[nodiscard]] std::vector<int> allowance(const Batch& batch) const;

  const Pipeline* pipeline_;
  BatchLimits limits_;
  int largest_chunk_;
  std::map<std::pair<Demand, int>, std::shared_ptr<const BatchSizes>> sizes_;
  std::map<std::pair<Demand, int>, double> budgets_;
  std::map<Demand, double> hurried_budgets_;
  std::map<int, double> lone_tokens_s_;
  std::map<Demand, std::shared_ptr<const BatchSizes>> large_chunk_paces_;
};

}  // namespace millrace::schedule
