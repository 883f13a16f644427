#pragma once

#include <vector>

#include "plan/estimate.h"
#include "plan/plan.h"

namespace millrace::plan {

struct Pipeline {
  std::vector<Replicas> stages;
  double score = 0;     // Tokens a second: of all requests, or of one stream.
  double requests = 0;  // How many requests fit in the pipeline's KV.
};

// Splits the layers among a pipeline's stages and scores the result.
class PipelineJudge {
 public:
  PipelineJudge(const Costs& costs, const Options& options)
      : costs_(costs), options_(options), estimator_(costs) {}

  // Adds or takes away layers until the stages hold the model, evening out their times while leaving each
  // stage KV for `requests` where that can be done. Returns false if the stages cannot hold the model.
  bool balance(Pipeline& pipeline, double requests);
  // Moves the fewest layers that the cuts allow from one stage to another. Returns false if stage `from` has
  // none to spare.
  bool shift(Pipeline& pipeline, std::size_t from, std::size_t to) const;
  // Sets the pipeline's score, which is zero if a machine cannot hold its stage. Missing links, and weights
  // that must be loaded, lower the score.
  void score(Pipeline& pipeline);

 private:
  // `cost_on` gives what the stage costs on each of its machines.
  template <typename CostOn>
  [[nodiscard]] double strain(const Pipeline& pipeline, std::size_t stage, double requests,
                              const CostOn& cost_on) const;
  bool balance_equal_layers(Pipeline& pipeline, double requests);
  bool balance_unequal_layers(Pipeline& pipeline, double requests) const;

  const Costs& costs_;
  const Options& options_;
  StagedEstimator estimator_;
  std::vector<double> strains_;
};

}  // namespace millrace::plan
