#pragma once

#include "coordinator/language_model.h"

namespace millrace::coordinator {

// Delays the change from one plan to the next until no conversation is lost by it. First the new plan's
// workers fetch the running conversations, while the old plan goes on serving. Then those conversations stop
// and save their last tokens. Each of the two waits is bounded.
class Handovers {
 public:
  using FindModel = std::function<LanguageModel*(ModelId)>;

  // Both references outlive it.
  Handovers(const Cluster& cluster, const Stores& stores, FindModel find_model)
      : cluster_(cluster), stores_(stores), find_model_(std::move(find_model)) {}

  // Takes all the actions that reconcile() gives, and returns those that need not wait.
  std::vector<Action> permit(std::vector<Action> actions);
  [[nodiscard]] bool is_waiting() const { return !waits_.empty(); }

 private:
  // The wait for one stage that is to be unloaded.
  struct Wait {
    double since_s = 0;
    std::optional<double> vacating_since_s;
  };

  bool must_wait(const Stage& stage, Wait& wait) const;

  const Cluster& cluster_;
  const Stores& stores_;
  FindModel find_model_;
  std::map<StageId, Wait> waits_;
};

}  // namespace millrace::coordinator
