#pragma once

#include "coordinator/planner.h"

namespace millrace::coordinator {

using Budget = std::map<WorkerId, Memory>;  // What may be filled on each worker, working memory included.

// A model's part of some workers.
struct Share {
  Budget memory;
  // The fraction of each worker's time that the model gets. It gets all the time of a worker that is not
  // listed.
  std::map<WorkerId, double> time;
};

// One model while a target is being planned: where it may go, and how it is planned on a given share.
class Tenant {
 public:
  Tenant(const Situation& situation, const Searches& searches, ModelId id);

  // Chooses the workers that the model may use, and the longest context that they could hold for it alone. If
  // there is none, this sets the verdict and returns false.
  bool survey(const Budget& all);
  [[nodiscard]] std::vector<int> allowed_contexts() const;  // The longest first.
  [[nodiscard]] bool fits(const Share& share, int context_tokens) const;
  // What a language model asks of the workers, in the order of `all`.
  [[nodiscard]] plan::Need need(const Budget& all) const;
  // Plans a language model with a context of at least `least_context`. A planned stage that matches a stage
  // in the cluster gets that stage's id. The verdict is kUnfit if there is no plan.
  [[nodiscard]] ModelTarget plan(const Share& share, int least_context) const;

  ModelId id;
  const ModelSpec* spec;
  const Demand* demand;
  ModelTarget target;  // This starts as the model's previous target.
  std::vector<WorkerId> workers;
  int best_context = 0;         // The longest context that the model may have and that could fit.
  int required_context = 0;     // A share of the workers is too small unless it holds this context.
  bool is_settled = false;      // Its target stands unless others need the memory.
  bool awaits_machine = false;  // Its stages stay as they are, with their KV, for a machine that is away.

 private:
  // Returns the workers that are ready. A worker on probation is left out if it has failed more than
  // `most_failures` times, unless it is serving the model now.
  [[nodiscard]] std::vector<WorkerId> candidates(int most_failures) const;
  [[nodiscard]] ClusterView view(const Share& share, int context_tokens) const;
  [[nodiscard]] Question question(const Share& share, int context_tokens) const;
  [[nodiscard]] ModelTarget target_for(const ClusterView& view, const plan::Plan& plan) const;
  [[nodiscard]] std::string shortage(const Budget& all, int context_tokens) const;

  const Situation* situation_;
  const Searches* searches_;
  bool is_in_place_ = false;  // Its previous target is intact, and none of its workers is absent.
};

}  // namespace millrace::coordinator
