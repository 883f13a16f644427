#pragma once

#include "coordinator/planner.h"
#include "coordinator/service.h"
#include "coordinator/stores.h"
#include "wire/executor.h"

namespace millrace::coordinator {

// The executor's lanes in the coordinator.
inline constexpr int kPlanningLane = 0;
inline constexpr int kMaskLane = 1;

// The parts of the Pool that a model may use. They all outlive the model.
struct PoolContext {
  wire::Executor& executor;
  const PoolOptions& options;
  Cluster& cluster;
  const Target& target;
  Stores& stores;
};

// The part that all kinds of model share: the announced context, the model's state, and the rule
// for how long a request waits. A model routes requests over whichever of its stages are serving. It never
// decides where those are.
class ManagedModel : public virtual ServedModel {
 public:
  ManagedModel(const PoolContext& pool, ModelId id, std::shared_ptr<const ModelSpec> spec)
      : pool_(pool), id_(id), spec_(std::move(spec)) {}

  [[nodiscard]] int context_tokens() const final {
    return announced_context_ > 0 ? announced_context_ : spec_->options.context_tokens;
  }
  [[nodiscard]] Health health() const final;
  [[nodiscard]] const std::shared_ptr<const ModelSpec>& spec() const { return spec_; }
  // Whether requests of every length can be served now.
  [[nodiscard]] bool is_whole() const { return usable_context_ > 0 && usable_context_ >= announced_context_; }
  [[nodiscard]] bool has_served() const { return announced_context_ > 0; }
  [[nodiscard]] Demand demand() const;

  // Notes that a worker which held some of the model is going or gone, so that a refusal can name it.
  void miss(const std::string& worker) { missing_.insert(worker); }
  void stop_missing(const std::string& worker) { missing_.erase(worker); }
  [[nodiscard]] const std::set<std::string>& missing() const { return missing_; }

  void tick();  // Call this every wire::kTickS.
  // Called when the serving stages, their workers or their links have changed.
  virtual void reroute() = 0;
  // Takes a message about one of the model's stages. Throws Error if it makes no sense.
  virtual void receive(const Stage& stage, wire::Message& message) = 0;
  // Whether the stage gets new requests, or still has some.
  [[nodiscard]] virtual bool is_using(StageId stage) const = 0;
  [[nodiscard]] virtual bool has_requests() const = 0;
  // Whether the load has changed so that another plan might be better. Each such change is reported once.
  virtual bool wants_review() { return false; }

 protected:
  [[nodiscard]] const ModelTarget& target() const { return pool_.target.models.at(id_); }
  // The serving stages that new requests may use. A draining worker's are among them only if `with_draining`.
  [[nodiscard]] std::vector<const Stage*> usable_stages(bool with_draining) const;
  // Sets the length of the longest request that can be served now, which is 0 without a route.
  void set_usable_context(int tokens, bool needs_draining_worker);
  [[nodiscard]] int usable_context() const { return usable_context_; }

  // A clock that runs only while the model cannot serve its announced context and is not simply loading. A
  // request notes the reading whenever it could be served, and is refused once has_waited_too_long() is true
  // of that reading.
  [[nodiscard]] double held_up_s() const { return held_up_s_; }
  [[nodiscard]] bool has_waited_too_long(double since_s) const;
  [[nodiscard]] std::string obstacle() const;  // Says in words why the model cannot serve every request.
  // The members of /cluster that every kind of model has.
  [[nodiscard]] Json describe_common() const;

  virtual void follow_load() {}  // Called on every tick.
  // Called on every tick on which the model has requests and is_whole() is false.
  virtual void refuse_overdue() {}
  virtual void add_demand(Demand& /*demand*/) const {}

  PoolContext pool_;
  ModelId id_;
  std::shared_ptr<const ModelSpec> spec_;

 private:
  [[nodiscard]] bool is_loading() const;
  [[nodiscard]] std::set<std::string> absent_workers() const;
  [[nodiscard]] std::string latest_failure() const;

  int announced_context_ = 0;
  int usable_context_ = 0;
  bool needs_draining_worker_ = false;
  std::set<std::string> missing_;
  double last_used_s_ = 0;
  double held_up_s_ = 0;
  double whole_at_s_ = 0;  // The value of `held_up_s_` when is_whole() was last true.
};

}  // namespace millrace::coordinator
