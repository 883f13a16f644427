#pragma once

#include "harvest/manager/launch.h"

namespace millrace::harvest {

// The part of a keeper that enforces time, with SIGSTOP and SIGCONT on the task's whole process tree.
//
// A task that takes its own turns is left alone until a step outstays its grace; the rest of that step then
// runs in bubbles only. One that has children, or uses the CPU while paused, is also frozen between bubbles.
// For any other command, or one whose steps are too slow, the enforcer takes the turns.
class TimeEnforcer {
 public:
  // The result of one patrol.
  struct Verdict {
    std::uint32_t wake_on = 0;  // When to patrol again: on these signals of the board, or at until_s.
    double until_s = 0;
    std::string offence;  // If this is not empty, it says why the task must be killed.
  };

  TimeEnforcer(Board& board, int slot, const Launch& launch, pid_t root);

  Verdict patrol(double now_s);
  // Gives up the turn, if the enforcer holds it.
  void stand_down();
  void freeze();
  void thaw();

 private:
  bool needs_gate(double now_s);
  bool uses_gpu(double now_s);
  Verdict gate(double now_s);
  Verdict watch_work(const Work& work, double now_s);
  [[nodiscard]] std::string offence_of(const Work& work, double now_s) const;
  Verdict watch_rest(double now_s);
  void look_for_leaks(double now_s);
  void account_turn(double now_s);
  void freeze_in_mid_work();
  [[nodiscard]] Verdict on_next_edge(double now_s) const;

  Board& board_;
  int index_;
  Slot& slot_;
  const Launch& launch_;
  pid_t root_;
  std::vector<pid_t> frozen_;
  std::optional<double> frozen_since_s_;
  // While the enforcer holds the turn, these say when the turn's time was last accounted for, and what the
  // bubble clock read then.
  std::optional<double> turn_s_;
  double turn_clock_s_ = 0;
  double managed_s_;  // When the task was last seen taking its own turns.
  double credited_cpu_s_;
  bool uses_gpu_ = false;
  double next_gpu_look_s_ = 0;
  // The state of look_for_leaks(). A task is leaky if it has children or uses the CPU while paused.
  bool leaky_ = false;
  double next_look_s_ = 0;
  double rest_cpu_s_ = 0;
  double rest_worked_s_ = -1;
  int restless_ = 0;
};

}  // namespace millrace::harvest
