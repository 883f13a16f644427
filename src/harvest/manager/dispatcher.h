#pragma once

#include <list>
#include <map>

#include "harvest/manager/attached_stage.h"
#include "harvest/manager/keepers.h"
#include "harvest/manager/memory.h"
#include "harvest/manager/store.h"

namespace millrace::harvest {

struct ManagerOptions {
  double slowdown_budget = 0.01;
  double grace_s = 0.05;
  double save_s = 10;
  int tasks_per_stage = 2;
};

// Matches the queue to the attached stages, and holds tasks to their memory limits. The decisions themselves
// are made in policy/ and fate.h. The class is not thread-safe, and it forks.
class Dispatcher {
 public:
  // Takes over the store's queue, with the tasks that an earlier manager left parked.
  Dispatcher(Store& store, const ManagerOptions& options);

  // Throws Error if `board_file` is not a board of this version. The reference lasts until end() is called on
  // the stage and tick() after that.
  AttachedStage& attach(Descriptor board_file, pid_t process);
  // Reads new tasks and cancellations from the store.
  void read_store();
  // Reaps, governs, measures memory and places. Call it every tenth of a second or so.
  void tick();
  // Writes progress and stage records. Changes of state are written as they happen.
  void write_store(bool with_stages);

  // Parks every task, and starts no more.
  void drain();
  [[nodiscard]] bool has_running_tasks() const;

 private:
  // A task's stay in one slot of a stage.
  struct Run {
    AttachedStage* stage = nullptr;
    Lease lease;
    double device_bytes = 0;
    double host_bytes = 0;
    // The task's recent work, which decays so that tasks of equal priority take turns.
    double recent_work_s = 0;
    double ranked_worked_s = 0;
    double fitted_s = 0;  // When the task's step last fitted one of the stage's bubbles.
    bool shrinking = false;

    [[nodiscard]] Slot& shared() const { return stage->board()->slots[lease.slot]; }
  };

  struct TrackedTask {
    Task task;
    Profile hint;
    std::optional<Run> run;
    TaskStatus stored;
    double seen_s = 0;
    bool is_ours = true;  // False while another host may still take the task from a shared queue.
    bool is_ending = false;
    std::string why_leaving;

    [[nodiscard]] bool is_parked() const { return !run && !task.status.run.empty(); }
  };

  // The memory of the host or of one GPU.
  struct Pool {
    MemoryForecast forecast;
    std::optional<MemoryReading> reading;
  };

  static inline const std::string kHost = "cpu";

  bool claim(TrackedTask& entry);
  void note_parked(TrackedTask& entry, const std::string& why);
  void reap();
  void conclude(TrackedTask& entry, const std::optional<Outcome>& outcome);
  void measure_memory(double now_s);
  void enforce_caps(TrackedTask& entry, const std::vector<pid_t>& processes);
  void relieve(const std::string& pool, double now_s);
  void rank(AttachedStage& stage, double elapsed_s);
  void place_queue();
  void move_misfits(const std::vector<Site>& sites);
  void start(TrackedTask& entry, AttachedStage& stage, double free_bytes);
  void order(TrackedTask& entry, Order order, const std::string& reason);
  void describe(TrackedTask& entry) const;
  void save(TrackedTask& entry);
  void save(StageRecord stage);

  [[nodiscard]] std::vector<TrackedTask*> residents(const AttachedStage& stage);
  [[nodiscard]] Site site(const AttachedStage& stage);
  [[nodiscard]] static Request request(const TrackedTask& entry);

  Store& store_;
  ManagerOptions options_;
  std::list<AttachedStage> stages_;
  std::map<TaskId, TrackedTask> entries_;  // Tasks that have not stopped.
  std::map<std::string, Pool> pools_;
  double ticked_s_ = 0;
  bool draining_ = false;
};

}  // namespace millrace::harvest
