#pragma once

#include "worker/stage_runner.h"

namespace millrace::worker {

// Runs the jobs of a model that one worker holds whole, and makes their answers for the coordinator. A run is
// short, so that the worker's other stages get their turns. One thread owns each runner.
class JobRunner {
 public:
  JobRunner(StageId id, Loaded loaded) : id_(id), loaded_(std::move(loaded)) {}
  JobRunner(const JobRunner&) = delete;
  JobRunner& operator=(const JobRunner&) = delete;
  virtual ~JobRunner() = default;

  [[nodiscard]] virtual bool has_work() const = 0;
  // Whether a client is waiting for the next run, which is so unless it is batch work. Call this and run()
  // only while has_work() is true.
  [[nodiscard]] virtual bool is_awaited() const = 0;
  virtual Run run() = 0;
  // Hands the loaded model back, and drops every job.
  virtual Loaded retire() && { return std::move(loaded_); }

 protected:
  StageId id_;
  Loaded loaded_;
};

// Embeds or ranks one job's passages in each run.
class EmbedRunner final : public JobRunner {
 public:
  using JobRunner::JobRunner;

  void receive(wire::EmbedT job);
  [[nodiscard]] bool has_work() const override { return !jobs_.empty(); }
  [[nodiscard]] bool is_awaited() const override { return !jobs_.front().is_batch; }
  Run run() override;

 private:
  std::deque<wire::EmbedT> jobs_;
};

// Guesses the next tokens of replies with a draft model. A run is one step of the model, so an order that is
// no longer wanted ends soon. The KV of a few recent conversations is kept, each in a slot.
class DraftRunner final : public JobRunner {
 public:
  DraftRunner(StageId id, Loaded loaded, Clock now_s);

  void receive(wire::DraftT order);
  [[nodiscard]] bool has_work() const override { return !jobs_.empty(); }
  [[nodiscard]] bool is_awaited() const override { return true; }
  Run run() override;
  Loaded retire() && override;

 private:
  // One sequence of the draft model's engine, which holds the KV of a recent conversation.
  struct Slot {
    engine::SequenceId id = 0;
    std::uint64_t request = 0;
    std::optional<std::string> cache_group;
    std::vector<Token> tokens;  // The tokens whose KV the slot holds.
    int snapshot = 0;           // The position that it can go back to, in a model that needs snapshots.
  };
  // An order for draft tokens, with the answer so far.
  struct Job {
    wire::DraftT order;  // Each draft token is appended to `order.tokens`.
    wire::DraftedT drafted;
    Slot* slot = nullptr;  // Null until its first run.
  };

  Slot& slot_for(const wire::DraftT& order);
  void clear(Slot& slot) const;
  int step(Job& job);

  Clock now_s_;
  std::list<Job> jobs_;
  std::list<Slot> slots_;  // The least recently used first.
};

}  // namespace millrace::worker
