#pragma once

#include "coordinator/planner.h"

namespace millrace::coordinator {

using Budget = std::map<WorkerId, Memory>;  // What may be filled on each worker, working memory included.

// A model's part of some workers.
struct Share {
  Budget memory;
  std::map<WorkerId, double>
      time;  // As in plan::Allotment. A worker that is not listed is the model's alone.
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
  // Plans a language model with a context of at least `least_context`. A stage that is like one in the
  // cluster gets its id. The verdict is kUnfit if there is no plan.
  [[nodiscard]] ModelTarget plan(const Share& share, int least_context) const;

  ModelId id;
  const ModelSpec* spec;
  const Demand* demand;
  ModelTarget target;  // It starts as the previous one.
  std::vector<WorkerId> workers;
  int best_context = 0;         // The longest that the model may have and that could fit.
  int required_context = 0;     // A share is too small unless it holds this one.
  bool is_settled = false;      // Its target stands unless others need the memory.
  bool awaits_machine = false;  // Its stages stay as they are, with their KV, for a machine that is away.

 private:
  // The workers that are ready, leaving out those on probation that have failed more often than this.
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
