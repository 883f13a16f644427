#pragma once

#include "coordinator/decide.h"
#include "coordinator/target.h"

namespace millrace::coordinator {

// What a model's clients are asking of it.
struct Demand {
  // Whether a model has no requests, only batch work, or a request that a client is waiting for.
  enum class Urgency { kIdle, kBatch, kAwaited };

  Urgency urgency = Urgency::kIdle;  // The urgency of the model's most urgent open request.
  int shortest_request_tokens = 0;   // A request's length counts its prompt and its reply so far.
  int longest_request_tokens = 0;
  double last_used_s = 0;
  double tokens_per_s = 0;  // The recent demand, in prompt and reply tokens together.
  plan::Workload workload;
  int announced_context = 0;  // What clients have been promised; 0 until the model has been served.
  // The longest request that can be served without draining workers; 0 if there is no such route.
  int usable_context = 0;
  int copies = 1;  // How many copies of an embedding model are wanted.
};

// The reasons to look again at models whose targets are intact.
struct Review {
  bool redivides = false;  // Whether the workers may be divided anew among all models.
  // The models that may look for a better layout, in their own memory and in what is free.
  std::set<ModelId> models;
  std::set<ModelId> growing;  // The models that may also take a longer context.
};

// The planner's whole input. It has no references to live state, so it can go to another thread.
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

// The searches that the planner uses. Seeded tests replace them, because the real ones have time limits and
// so do not replay.
struct Searches {
  std::function<plan::Outcome(const Question&)> layout = decide;
  // Whether to improve the division of workers among models by annealing, and to weigh each context against
  // its speed.
  bool refines = true;
};

// Plans one target for all models, and disturbs as little as it can. A model that needs a plan first tries
// the memory that is free. Failing that, all models share the workers anew, and if they do not all fit, the
// idle ones give way. It takes up to about two seconds for each model that it plans, on any thread.
Target plan_target(const Situation& situation, const Searches& searches);

}  // namespace millrace::coordinator
