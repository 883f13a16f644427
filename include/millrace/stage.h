#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace millrace::harvest {

struct StageOptions {
  int index = 0;               // The stage's place in its pipeline.
  std::string device = "cpu";  // "cpu", "cuda:N", or "emulated:NAME" for rehearsals.
  std::string job;             // The pipeline's name in reports; by default, the program's name.
  // The most memory that side tasks may hold on this stage. With 0, the limit is the device's free memory
  // less some headroom.
  std::uint64_t memory_bytes = 0;
  // The share of its time that the job may lose to side tasks. With 0, the manager's budget applies.
  double slowdown_budget = 0;
  // How long after a bubble's end a step may still be running. An open-ended bubble can end at any moment, so
  // on a GPU it takes only steps no longer than this budget plus a hundredth of the bubble's age.
  double latency_budget_s = 0;
  // How many stages the whole job has, replicas included. Their delays add up, so they share one budget.
  int stage_count = 1;
};

struct SideTaskStatus {
  std::string name;
  std::string state;  // "submitted", "created", "paused" or "running".
  std::uint64_t steps = 0;
};

// Totals since the stage was made.
struct StageActivity {
  bool connected = false;  // Whether a manager knows this stage now.
  double bubble_s = 0;
  double harvested_s = 0;  // The part of bubble_s in which a side task worked.
  std::vector<SideTaskStatus> tasks;
};

// One stage of a pipeline, which offers its waits to the side tasks of this host's `millrace harvest start`.
// The manager may start, stop or die at any time: a background thread finds it, and nothing here waits for it
// or fails without it. Side tasks of a CPU stage run on the cores of the thread that made the stage.
//
// One thread at a time marks bubbles; activity() may be called from any. A mark takes a few microseconds.
class Stage {
 public:
  // Throws std::invalid_argument for an unknown kind of device or a negative budget.
  explicit Stage(const StageOptions& options = {});
  Stage(const Stage&) = delete;
  Stage& operator=(const Stage&) = delete;
  ~Stage();

  // Begins a wait that recurs. Its length is learned from earlier bubbles with the same label. Reports group
  // labels by what precedes a '#', as in "await-gradient#3". Each of the three begin functions first ends the
  // bubble before it, if that one is still open.
  void begin_bubble(std::string_view label) noexcept;
  // Begins a wait whose length the caller knows, as when the next batch is due in `seconds`.
  void begin_timed_bubble(double seconds, std::string_view label = "timed") noexcept;
  // Begins a wait with no end in sight, as when no request is routed to this stage.
  void begin_open_bubble(std::string_view label = "idle") noexcept;
  // Does nothing if no bubble is open.
  void end_bubble() noexcept;

  // Optional: marks the end of a training step, so that the report can compare steps with and without side
  // work.
  void end_step() noexcept;

  // On CUDA the host runs ahead of the device, so marks take effect in the order of this CUstream. Until it
  // is set they take effect at once, which suits a caller that synchronises before it waits.
  void use_stream(void* stream) noexcept;

  // Parks this stage's side tasks and keeps new ones away until resume(). Waits up to `timeout_s` for them to
  // be frozen and their GPU memory to be released, and returns whether they were. Calls nest.
  bool suspend(double timeout_s = 120) noexcept;
  void resume() noexcept;

  // Reads shared memory only.
  [[nodiscard]] StageActivity activity() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace millrace::harvest
