#pragma once

#include "coordinator/decide.h"
#include "coordinator/listing.h"
#include "coordinator/routes.h"

namespace millrace::coordinator {

// Keeps the model served as workers come and go. After any change it first routes over what is still loaded,
// and then asks, off the loop, whether another plan would be better. A new plan is prepared while the old one
// serves, and takes over only when all its workers are ready.
class Deployment {
 public:
  Deployment(Environment& environment, const Options& options, const Listing& listing, Roster& roster,
             Requests& requests);

  // A member has gone or begun to drain, or a link has changed.
  void cluster_changed();
  // Only a new plan could make use of the change.
  void reconsider();
  void prepared(Member& member, const wire::PreparedT& prepared);
  // Takes a group's stage from all of its members.
  void dissolve(StageId stage);
  // The pool has divided its workers anew.
  void allotments_changed();
  void tick();

  [[nodiscard]] const std::optional<Flow>& flow() const { return flow_; }
  [[nodiscard]] int context_tokens() const { return context_.tokens; }
  [[nodiscard]] std::string state() const;  // waiting, loading, serving or unavailable
  [[nodiscard]] std::string detail() const;
  // Why the planner chose what is served.
  [[nodiscard]] const std::string& choice() const { return choice_; }
  // The workers that are staying, each with all that it offers. It is for the shortest context that would do.
  [[nodiscard]] ClusterView view_for_division() const;
  [[nodiscard]] ClusterView view(const std::function<bool(const Member&)>& include) const;

 private:
  struct Context {
    int tokens = 0;
    cluster::Footprint model;  // Some models take memory for each sequence by the context's length.
  };

  [[nodiscard]] Context context_of(int tokens) const;
  // Those that a new plan may have, the longest first.
  [[nodiscard]] std::vector<int> contexts_to_try() const;
  [[nodiscard]] ClusterView view(const std::function<bool(const Member&)>& include,
                                 const Context& context) const;
  [[nodiscard]] Question question_for(int context_tokens) const;
  void reroute();
  [[nodiscard]] Conditions conditions() const;
  [[nodiscard]] bool is_review_due(double now_s) const;
  // What the first plan is still waiting for, if anything.
  [[nodiscard]] std::optional<std::string> awaited() const;
  void ask();
  void adopt(const ClusterView& view, const plan::Outcome& outcome);
  // `stage` has no id yet, and is empty if the plan leaves the members out.
  void prepare(const std::vector<MemberId>& members, HeldStage stage);
  [[nodiscard]] std::vector<std::unique_ptr<wire::PartT>> parts_for(const Member& member,
                                                                    const HeldStage& stage) const;
  void warn_of_drainers();
  void unload(StageId stage);
  void unload_broken_groups();
  void advance();
  void retire(const std::vector<std::pair<Member*, std::optional<HeldStage>>>& replacements);
  void dismiss_drained();

  const Environment& environment_;
  Errands errands_;
  const Options& options_;
  const Listing& listing_;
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
  double changed_s_ = 0;
  double unrouted_s_ = 0;  // When the last route was lost.
  StageId next_stage_;
};

}  // namespace millrace::coordinator
