#pragma once

#include <map>

#include "worker/platform.h"

namespace millrace::worker {

// A worker's models and stages. It measures, fetches, loads and unloads as the coordinator says, and reports
// each outcome. It decides nothing: the coordinator's ledger says what fits. Use it on the loop's thread
// only.
class Stages {
 public:
  using Reply = std::function<void(wire::Frame)>;

  Stages(Platform& platform, Reply reply) : platform_(platform), reply_(std::move(reply)) {}
  Stages(const Stages&) = delete;
  Stages& operator=(const Stages&) = delete;
  ~Stages();  // cancel_all() must have been called, and the executor stopped.

  void add_model(wire::ModelT model);
  void drop_model(std::uint32_t number) { models_.erase(number); }

  // Throws Error if the assignment makes no sense.
  void assign(wire::AssignT assign);
  void load(StageId id);
  void shrink(const wire::ShrinkT& limits);
  void unload(StageId id);
  [[nodiscard]] bool takes_batches(StageId id) const {
    return holds(id) && stages_.at(id)->phase == Stage::Phase::kQueued;
  }

  // Lists every stage in a Join.
  void introduce(wire::JoinT& join);
  // Starts a new session. The stages that introduce() last listed get ids from `first` on, and lose their
  // sequences.
  void renumber(StageId first);
  // Gives up all slow work. The compute thread and the lanes must be stopped next.
  void cancel_all();

 private:
  // A model that the coordinator has introduced.
  struct Model {
    std::string fingerprint;
    std::shared_ptr<const ModelLoader> loader;  // Null while it is being measured.
  };
  // A stage on this worker, from its Assign until it is unloaded.
  struct Stage {
    // A loaded stage is kQueued if the run queue holds it, or kFollowing if it repeats the steps of a group's
    // leader.
    enum class Phase { kFetching, kFetched, kLoading, kQueued, kFollowing, kUnloading };

    wire::AssignT assign;  // `assign.stage` is kept up to date when the stage is renumbered.
    Model model;
    Phase phase = Phase::kFetching;
    std::shared_ptr<Group> group;
    StageId group_id = 0;  // The id that the stage had when it joined its group.
    ModelLoader::Fetched fetched;
    Cancelled cancelled = false;
  };
  using StagePointer = std::shared_ptr<Stage>;

  [[nodiscard]] bool holds(StageId id) const { return stages_.contains(id); }
  // Runs `work` off the loop, and then the task that it returns. If it throws, the stage has failed.
  void offload(int lane, const StagePointer& stage, std::function<wire::Task()> work);
  void start_serving(const StagePointer& stage, Loaded loaded);
  void follow(const StagePointer& stage, Loaded loaded);
  void report(const Stage& stage, wire::StageOutcome outcome, const std::string& error = {}) const;
  // Forgets a stage that holds no memory, and reports that.
  void end(const StagePointer& stage, const std::string& error = {});

  Platform& platform_;
  Reply reply_;
  std::map<std::uint32_t, std::shared_ptr<Model>> models_;  // By the coordinator's number.
  std::map<StageId, StagePointer> stages_;
  std::vector<StageId> introduced_;
};

}  // namespace millrace::worker
