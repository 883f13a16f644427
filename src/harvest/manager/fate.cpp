#include "harvest/manager/fate.h"

#include <format>
#include <utility>

#include "base/units.h"

namespace millrace::harvest {

TaskStatus fate_of(const Task& task, const std::optional<Outcome>& outcome,
                   std::optional<std::uint64_t> saved_steps) {
  constexpr int kMostLostKeepers = 3;
  constexpr int kMostFruitlessKills = 3;
  TaskStatus status = task.status;
  status.lost_keepers += outcome ? 0 : 1;
  Outcome end =
      outcome.value_or(Outcome{.result = status.lost_keepers < kMostLostKeepers ? "evicted" : "failed",
                               .reason = "its keeper process was lost"});
  if (end.steps > 0) status.steps = end.steps;
  if (end.step_s > 0) status.step_s = end.step_s;
  if (end.worked_s > 0) status.worked_s = status.earlier_worked_s + end.worked_s;
  status.earlier_worked_s = status.worked_s;
  status.run.clear();
  status.keeper = 0;
  const auto stop = [&](const std::string& result, std::string reason) {
    status.state = "stopped";
    status.result = result;
    status.reason = std::move(reason);
    return status;
  };
  const auto queue = [&](std::string reason) {
    status.state = "submitted";
    status.place.clear();
    status.reason = status.evicted = std::move(reason);
    return status;
  };
  // A task that is killed again and again at the same place probably brings that on itself.
  if (end.was_killed && (saved_steps || status.retried < task.spec.retries)) {
    const std::uint64_t progress = saved_steps.value_or(end.steps);
    status.kills = std::exchange(status.killed_at_step, progress) == progress ? status.kills + 1 : 1;
    if (status.kills <= kMostFruitlessKills) {
      end.result = "evicted";
      end.reason = "its process was killed";
    }
  }
  const bool is_cut_short = end.result == "evicted" || end.result == "unstarted";
  if (is_cut_short && task.cancelled) return stop("cancelled", "cancelled");
  if (end.result == "unstarted") return queue("");
  if (end.result == "finished" || end.result == "cancelled") return stop(end.result, end.reason);
  const std::string ended = "ended because " + end.reason;
  if (end.may_have_finished)
    return stop("ended", ended + "; it may have finished first, so it is not run again");

  const std::uint64_t lost_steps = status.steps - std::min(status.steps, saved_steps.value_or(0));
  const double kept_s = status.worked_s - status.lost_s;
  const double lost_s = saved_steps && status.steps > 0
                            ? kept_s * static_cast<double>(lost_steps) / static_cast<double>(status.steps)
                            : kept_s;
  status.lost_s += lost_s;
  if (!is_cut_short) return stop(end.result, end.reason);
  const std::string loss = status.steps > 0 ? std::format("{} steps were lost", lost_steps)
                                            : format_seconds(lost_s) + " of work was lost";
  if (!saved_steps && status.retried >= task.spec.retries)
    return stop("ended", std::format("{}; {}, and it can neither resume nor use --retries", ended, loss));
  status.retried += saved_steps ? 0 : 1;
  status.steps = saved_steps.value_or(0);
  return queue(std::format("{}; {}, and it will {}", ended, loss, saved_steps ? "resume" : "start over"));
}

}  // namespace millrace::harvest
