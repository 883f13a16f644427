#pragma once

#include "coordinator/cluster.h"
#include "plan/need.h"

namespace millrace::coordinator {

// What the planner wants for one model.
struct ModelTarget {
  // Whether the planner has placed the model, and if not, why.
  enum class Verdict {
    kPending,  // It cannot be planned yet.
    kPlaced,
    kAsleep,  // It would fit, but other models have the memory.
    kUnfit,   // It would not fit even if it were alone.
  };

  Verdict verdict = Verdict::kPending;
  std::string reason;  // Why a placed model has this plan, or why another has none.
  std::vector<StageSpec> stages;
  // The model is asleep although it has requests, and a plan has already been asked for or made with that in
  // mind.
  bool is_awaited = false;
  std::map<WorkerId, std::string> left_out;  // Why the plan does not use a worker.
  std::map<WorkerId, plan::Allotment> allotments;

  [[nodiscard]] int context_tokens() const;  // The shortest context among the stages; 0 without stages.
};

// What the planner wants for the whole cluster. Its stages together fit the workers' memory.
struct Target {
  std::map<ModelId, ModelTarget> models;
  StageId newest_stage = 0;  // The newest stage that the planner knew of when it made this target.
};

// Whether the model's target can still be reached: it has stages, and none of them is gone, is being unloaded
// or has a draining member.
bool is_intact(const ModelTarget& target, const Cluster& cluster);

// An order that moves one stage to its next state.
struct Action {
  StageId stage = 0;
  StageEvent event = StageEvent::kFetch;

  bool operator==(const Action&) const = default;
};

// The next steps from the actual state towards the target; empty if there is nothing to do but wait. Perform
// them all, and ask again. It is a pure function.
//
// A model's new stages are fetched and loaded while its old ones serve, and take over together. A stage that
// is in memory but no longer wanted stays until then, or until its memory is needed.
std::vector<Action> reconcile(const Target& target, const Cluster& cluster);

}  // namespace millrace::coordinator
