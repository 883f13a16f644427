#pragma once

#include "coordinator/decide.h"
#include "coordinator/library.h"
#include "coordinator/routes.h"

namespace millrace::coordinator {

// Keeps the model served as workers come and go. After any change it first routes over what is still loaded,
// and then asks, off the loop, whether another plan would be better. A new plan is prepared while the old one
// serves, and takes over only when all its workers are ready.
class Deployment {
 public:
  Deployment(wire::Loop& loop, const Options& options, const Library& library, Roster& roster,
             Requests& requests);

  // A member has gone or begun to drain, or a link has changed.
  void cluster_changed();
  // Only a new plan could make use of the change.
  void reconsider();
  void prepared(Member& member, const wire::PreparedT& prepared);
  // Takes a group's stage from all of its members.
  void dissolve(StageId stage);
  void tick();

  [[nodiscard]] const std::optional<Flow>& flow() const { return flow_; }
  [[nodiscard]] int context_tokens() const { return context_.tokens; }
  [[nodiscard]] std::string state() const;  // waiting, loading, serving or unavailable
  [[nodiscard]] std::string detail() const;
  [[nodiscard]] const std::string& choice() const {
    return choice_;
  }  // Why the planner chose what is served.
  [[nodiscard]] Survey survey(const std::function<bool(const Member&)>& include) const;

 private:
  struct Context {
    int tokens = 0;
    cluster::Footprint model;  // Some models take memory for each sequence by the context's length.
  };

  [[nodiscard]] Context context_of(int tokens) const;
  // Those that a new plan may have, the longest first.
  [[nodiscard]] std::vector<int> contexts_to_try() const;
  [[nodiscard]] Survey survey(const std::function<bool(const Member&)>& include,
                              const Context& context) const;
  void reroute();
  [[nodiscard]] Conditions conditions() const;
  [[nodiscard]] bool is_review_due(double now_s) const;
  // What the first plan is still waiting for, if anything.
  [[nodiscard]] std::optional<std::string> awaited() const;
  void ask();
  void adopt(const Survey& survey, const plan::Outcome& outcome);
  // `stage` has no id yet, and is empty if the plan leaves the members out.
  void prepare(const std::vector<MemberId>& members, Stage stage);
  void unload(StageId stage);
  void unload_broken_groups();
  void advance();
  void retire(const std::vector<std::pair<Member*, std::optional<Stage>>>& replacements);
  void dismiss_drained();

  wire::Loop& loop_;
  const Options& options_;
  const Library& library_;
  Roster& roster_;
  Requests& requests_;
  Context context_;
  Context target_context_;  // Of the plan being prepared.
  ForcedLayout forced_;

  std::optional<Flow> flow_;
  std::map<MemberId, plan::Placement> target_;  // The members that the plan being prepared uses.
  std::string choice_;
  std::string target_choice_;
  std::optional<std::string> unfit_;
  bool has_served_ = false;
  bool stale_ = true;  // Something has changed since the last question.
  bool asking_ = false;
  double asked_s_ = 0;
  std::uint64_t asked_tokens_ = 0;
  Conditions asked_conditions_;
  double unrouted_s_ = 0;  // When the last route was lost.
  StageId next_stage_;
  wire::Background planner_;
};

}  // namespace millrace::coordinator
