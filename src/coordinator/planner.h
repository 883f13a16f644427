#pragma once

#include "coordinator/decide.h"
#include "coordinator/target.h"

namespace millrace::coordinator {

// What a model's clients are asking of it.
struct Demand {
  enum class Urgency { kIdle, kBatch, kAwaited };

  Urgency urgency = Urgency::kIdle;  // That of its most urgent open request.
  int shortest_request_tokens = 0;   // These two count the prompt and the reply so far.
  int longest_request_tokens = 0;
  double last_used_s = 0;
  double tokens_per_s = 0;  // Lately, of prompts and replies together.
  plan::Workload workload;
  int announced_context = 0;  // What clients have been promised; 0 until the model has been served.
  int usable_context = 0;     // What the workers that are staying can serve now; 0 if they have no route.
  int copies = 1;             // Wanted, of an embedding model.
};

// The reasons to look again at models whose targets are intact.
struct Review {
  bool redivides = false;     // The models may trade machines.
  std::set<ModelId> models;   // These may find a better layout in the memory that they have, or that is free,
  std::set<ModelId> growing;  // and these a longer context too.
};

// Everything that the planner goes by. It refers to nothing live, so it can go to another thread.
struct Situation {
  struct Model {
    std::shared_ptr<const ModelSpec> spec;
    Demand demand;
  };

  Cluster cluster;
  std::map<ModelId, Model> models;
  Target previous;
  Review review;
  int local_workers = 0;
};

// The searches that the planner uses. Seeded tests replace them, since they stop by the clock.
struct Searches {
  std::function<plan::Outcome(const Question&)> layout = decide;
  bool refines = true;  // Also anneal the division among models, and price contexts against speed.
};

// Plans one target for all models, and disturbs as little as it can. A model that needs a plan first tries
// the memory that is free. Failing that, all models share the workers anew, and if they do not all fit, the
// idle ones give way. It takes up to about two seconds for each model that it plans, on any thread.
Target plan_target(const Situation& situation, const Searches& searches);

}  // namespace millrace::coordinator
