#pragma once

#include "coordinator/embedding_model.h"
#include "coordinator/handovers.h"

namespace millrace::coordinator {

// The coordinator's control loop. Workers' messages and tick() change the Cluster. The planner makes a Target
// from the Cluster, off the loop, and reconcile() gives the actions that lead to the Target. The pool touches
// no clock, socket or thread itself. Use it on the loop's thread only.
//
// pool.cpp has the models and the planning, pool_workers.cpp the workers and links, and pool_stages.cpp the
// stages.
class Pool {
 public:
  Pool(wire::Executor& executor, PoolOptions options, Searches searches = {});

  // A model lives until it is removed, which must wait until it has no request.
  // A language model's `draft` model may be null, and is removed with it.
  LanguageModel& add_language_model(std::shared_ptr<const ModelSpec> spec,
                                    std::shared_ptr<const ModelSpec> draft);
  EmbeddingModel& add_embedding_model(std::shared_ptr<const ModelSpec> spec);
  void remove(const ServedModel& model);

  // Takes a connection that began with this Join. A worker that cannot join is told why.
  void join(std::unique_ptr<wire::Connection> connection, wire::JoinT join);
  // Tells the worker of that name to hand over its work and exit. Returns false if no such worker is present.
  bool drain(const std::string& name);
  void clear_conversations() { stores_.clear(); }
  void tick();  // Call this every wire::kTickS.

  [[nodiscard]] const Cluster& cluster() const { return cluster_; }

 private:
  // Models and planning.
  template <typename Kind, typename... More>
  Kind& add(std::shared_ptr<const ModelSpec> spec, More... more);
  // Returns null if the model is of another kind, or has been removed.
  [[nodiscard]] LanguageModel* language_model(ModelId id) const;
  void want_plan();
  void want_review(ModelId model, bool may_grow);
  void look_for_reasons_to_plan();
  [[nodiscard]] std::string awaited_workers() const;
  void plan_if_due();
  void adopt(Target target);
  // Performs every action that reconcile() allows now, updates stale routes, and starts a plan if one is due.
  // Call it after changing the cluster.
  void settle();

  // Workers and links.
  void admit(std::unique_ptr<wire::Connection> connection, wire::JoinT join);
  void resume(Worker& worker, std::unique_ptr<wire::Connection> connection, wire::JoinT join);
  void attach(Worker& worker, std::unique_ptr<wire::Connection> connection, StageId first_stage);
  void change(Worker& worker, WorkerEvent event);
  void forget(WorkerId id);
  void receive(WorkerId id, wire::Message& message);
  void handle(Worker& worker, wire::Message& message);
  void introduce(ModelId model, Worker& worker);
  void measured(Worker& worker, const wire::MeasuredT& measured);
  void note_failure(Worker& worker, ModelId model, const std::string& error);
  void take_status(Worker& worker, wire::StatusT status);
  void tick_worker(Worker& worker);
  void probe(LinkEnds ends, LinkTable::Purpose purpose);
  void link_lost(Worker& from, const wire::LinkLostT& lost);
  void links_changed();
  void tend_links();

  // Stages.
  void inherit_stages(const Worker& worker);
  void enter(StageSpec& spec);
  bool shrink(Stage& stage, const StageSpec& smaller);
  void perform(const Action& action);
  void change(Stage& stage, StageEvent event);
  void close_links_to(StageId stage);
  void take_report(Worker& worker, Stage& stage, const wire::StageReportT& report);
  void stage_faulted(Worker& worker, const Stage& stage, wire::Message& message);
  void announce_plan(ModelId model);

  wire::Executor& executor_;
  wire::TaskScope tasks_{executor_};
  const PoolOptions options_;
  const Searches searches_;

  Cluster cluster_;
  Target target_;
  Stores stores_{cluster_, target_};
  std::map<ModelId, std::unique_ptr<ManagedModel>> models_;
  Handovers handovers_{cluster_, stores_, [this](ModelId id) { return language_model(id); }};
  ModelId newest_model_ = 0;
  WorkerId newest_worker_ = 0;
  std::set<ModelId> stale_routes_;  // The models that settle() must reroute.

  bool has_formed_ = false;              // The workers that the first plan waits for have come.
  bool is_planning_ = false;             // The planner is at work.
  std::optional<double> plan_wanted_s_;  // Since when a new target has been wanted, if one is.
  Review review_;                        // What the next plan is to look at again.
  double planned_s_ = 0;
  double divided_s_ = 0;
  double retried_links_s_ = 0;
  bool may_have_links_to_review_ = false;  // Routes have changed since all links in use were last reviewed.
};

}  // namespace millrace::coordinator
