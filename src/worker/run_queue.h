#pragma once

#include <atomic>

#include "worker/batch_share.h"
#include "worker/job_runners.h"
#include "worker/meter.h"

namespace millrace::worker {

// All of a worker's waiting work, for every model. Stages with work that a client is waiting for take turns,
// a run each, and batch work gives way to them as BatchShare says. The queue has no thread of its own. One
// thread makes all calls, and a message for an unknown stage is dropped.
class RunQueue {
 public:
  // How the queue sends frames onward, and tells its owner when to expect a batch back.
  struct Handlers {
    // Sends a frame to a stage on another worker, or to schedule::kCoordinator.
    std::function<void(StageId to, wire::Frame frame)> send;
    // Says that a batch has just left, whose sequences took `away_s` to come back last time.
    std::function<void(double away_s)> expect_return;
  };

  RunQueue(Clock now_s, Handlers handlers) : now_s_(std::move(now_s)), handlers_(std::move(handlers)) {}

  void add(StageId id, Loaded loaded);
  // Gives the stage back with all its sequences and jobs dropped. The stage must exist.
  Loaded remove(StageId id);
  void shrink(const wire::ShrinkT& limits);

  void receive(wire::BatchT batch);
  void receive(wire::EmbedT job);
  void receive(wire::DraftT order);
  void release(const wire::ReleaseT& release);
  void receive(const wire::SaveT& save);
  // Calls `work` with the runner of a stage that is restoring a sequence. Returns false if the stage is gone,
  // or `work` throws Error.
  bool restore(StageId id, const std::function<void(StageRunner&)>& work);
  // `on_saves` gets what the stages have for the store. They copy no more while `*backlog_bytes` is high.
  void save_with(std::function<void(StageId, Saves)> on_saves,
                 const std::atomic<std::int64_t>* backlog_bytes);
  void set_activation_bits(std::map<StageId, int> bits) { activation_bits_ = std::move(bits); }
  void set_occupancy(const wire::OccupancyT& occupancy);

  // Gives each stage one turn. Returns false if no stage could run anything.
  bool run_turns();
  // After run_turns() has returned false, when to call it again even if nothing arrives.
  [[nodiscard]] std::optional<double> wake_s() const { return wake_s_; }
  // Whether the coordinator has routed any request through this worker.
  [[nodiscard]] bool has_requests() const;
  [[nodiscard]] Meter& meter() { return meter_; }

 private:
  // A loaded stage, with the runner for its kind of model.
  struct Stage {
    std::unique_ptr<StageRunner> runner;
    std::unique_ptr<JobRunner> jobs;  // In place of `runner`, for an embedding model or a draft model.
    bool has_requests = false;
    std::optional<double> starved_since_s;  // Set while its next run waits for KV blocks to be released.

    [[nodiscard]] bool has_work() const { return runner ? runner->has_work() : jobs->has_work(); }
    [[nodiscard]] bool is_awaited() const { return runner ? runner->is_awaited() : jobs->is_awaited(); }
  };

  // Calls `work` with that stage's runner, if there is one, and reports an Error to the coordinator.
  void with_runner(StageId id, const std::function<void(StageRunner&)>& work);
  template <typename Runner, typename Job>
  void give_job(Job job);
  bool take_turn(StageId id, Stage& stage);
  std::optional<Run> run_batch(Stage& stage);
  void pass_on(StageId id, Stage& stage, Run& run) const;
  bool save(StageId id, StageRunner& runner, int tokens);
  void report_failure(StageId id, const std::string& error) const;
  void wake_at(double time_s) { wake_s_ = std::min(time_s, wake_s_.value_or(time_s)); }

  Clock now_s_;
  Handlers handlers_;
  std::function<void(StageId, Saves)> on_saves_;
  const std::atomic<std::int64_t>* backlog_bytes_ = nullptr;
  std::map<StageId, Stage> stages_;
  std::map<StageId, int> activation_bits_;  // By the stage that gets the activations.
  BatchShare batch_share_;
  std::optional<double> wake_s_;
  Meter meter_;
};

}  // namespace millrace::worker
