#include "harvest/manager/dispatcher.h"

#include <sys/wait.h>

#include <chrono>

#include "base/error.h"
#include "base/log.h"
#include "base/system.h"
#include "base/units.h"
#include "harvest/client/checkpoint.h"
#include "harvest/manager/fate.h"
#include "harvest/manager/processes.h"

namespace millrace::harvest {

Dispatcher::Dispatcher(Store& store, const ManagerOptions& options) : store_(store), options_(options) {
  read_store();
  for (auto& [id, entry] : entries_) {
    if (entry.is_parked() && entry.task.status.state != "parked") note_parked(entry, "its manager stopped");
  }
  reap();
  for (StageRecord& stage : store_.stages(true)) {
    if (std::exchange(stage.attached, false)) store_.save_stage(stage);
  }
}

AttachedStage& Dispatcher::attach(Descriptor board_file, pid_t process) {
  AttachedStage& stage = stages_.emplace_back(std::move(board_file), process, options_.slowdown_budget);
  log::info("{} attached", stage.name());
  return stage;
}

void Dispatcher::read_store() {
  std::erase_if(entries_,
                [&](const auto& one) { return !one.second.is_ours && store_.is_claimed(one.first); });
  for (Task& task : store_.unfinished_tasks([&](TaskId id) { return !entries_.contains(id); })) {
    const TaskId id = task.id;
    const Profile hint = store_.profile(task.command).value_or(Profile{});
    const bool is_ours = store_.is_claimed(id) && store_.claim(id);
    const double seen_s = monotonic_seconds();
    entries_[id] = {.task = std::move(task), .hint = hint, .seen_s = seen_s, .is_ours = is_ours};
  }
  for (auto& [id, entry] : entries_) {
    if (entry.task.status.state == "stopped" || !store_.is_cancelled(id) || !claim(entry)) continue;
    entry.task.cancelled = true;
    if (entry.task.status.run.empty()) {
      conclude(entry, Outcome{.result = "cancelled", .reason = "cancelled"});
    } else {
      order(entry, Order::kCancel, "cancelled");
    }
  }
}

bool Dispatcher::claim(TrackedTask& entry) {
  return entry.is_ours = entry.is_ours || store_.claim(entry.task.id);
}

void Dispatcher::tick() {
  const double now_s = monotonic_seconds();
  const double elapsed_s = now_s - std::exchange(ticked_s_, now_s);
  const bool had_stages = !stages_.empty();
  reap();
  std::erase_if(entries_, [](const auto& one) { return one.second.stored.state == "stopped"; });
  for (auto stage = stages_.begin(); stage != stages_.end();) {
    stage->govern(now_s);
    rank(*stage, elapsed_s);
    const std::vector<TrackedTask*> tasks = residents(*stage);
    if (stage->ended()) {
      for (TrackedTask* entry : tasks) order(*entry, Order::kPark, "its stage has ended");
    }
    if (stage->ended() && tasks.empty()) {
      log::info("{} has ended", stage->name());
      StageRecord record = stage->record();
      stage = stages_.erase(stage);
      save(std::move(record));
    } else {
      ++stage;
    }
  }
  const bool is_idle = stages_.empty() &&
                       std::ranges::none_of(entries_, [](const auto& one) { return one.second.is_parked(); });
  // The next trainer has a peak of its own.
  if (is_idle || (had_stages && stages_.empty())) pools_.clear();
  if (!is_idle) measure_memory(now_s);
  // A task that was just being offered a slot may have missed the order to leave.
  draining_ ? drain() : place_queue();
}

void Dispatcher::write_store(bool with_stages) {
  for (auto& [id, entry] : entries_) {
    describe(entry);
    save(entry);
  }
  if (!with_stages) return;
  for (const AttachedStage& stage : stages_) save(stage.record());
}

void Dispatcher::drain() {
  draining_ = true;
  for (auto& [id, entry] : entries_) {
    if (entry.run) order(entry, Order::kPark, "the manager stopped");
  }
}

bool Dispatcher::has_running_tasks() const {
  return std::ranges::any_of(entries_, [](const auto& one) { return one.second.run.has_value(); });
}

void Dispatcher::reap() {
  while (waitpid(-1, nullptr, WNOHANG) > 0) continue;
  for (auto& [id, entry] : entries_) {
    if (!entry.is_ours) continue;
    if (entry.task.status.run.empty() || (entry.run && !has_hung_up(entry.run->lease.link))) continue;
    const fs::path folder = store_.task_folder(id);
    std::string why;
    if (entry.run) {
      describe(entry);
      const Run run = *std::exchange(entry.run, std::nullopt);
      run.stage->board()->release_turn_of(run.lease.slot);
      run.stage->board()->wake(~0U);
      if (run.shared().occupied())
        why = entry.why_leaving.empty() ? "its stage was suspended or has ended" : entry.why_leaving;
    }
    if (keeper_is_alive(folder)) {
      if (!why.empty()) note_parked(entry, why);
      // A keeper whose task is not parked is writing how the task ended.
      entry.is_ending = entry.is_ending || entry.task.status.state != "parked";
      continue;
    }
    std::optional<Outcome> outcome = read_outcome(folder);
    if (outcome && outcome->reason.empty())
      outcome->reason = entry.why_leaving.empty() ? "it was told to stop" : entry.why_leaving;
    if (!outcome) kill_run(entry.task.status.run);
    conclude(entry, outcome);
  }
}

void Dispatcher::note_parked(TrackedTask& entry, const std::string& why) {
  TaskStatus& status = entry.task.status;
  log::info("task {} ({}) is parked: {}", entry.task.id, entry.task.spec.name, why);
  status.state = "parked";
  status.place.clear();
  status.reason = status.evicted = "parked because " + why;
  save(entry);
}

void Dispatcher::conclude(TrackedTask& entry, const std::optional<Outcome>& outcome) {
  const Checkpoint saved(store_.task_folder(entry.task.id));
  const TaskStatus& status = entry.task.status =
      fate_of(entry.task, outcome, saved.exists() ? std::optional(saved.steps()) : std::nullopt);
  entry.is_ending = false;
  log::info("task {} ({}): {}", entry.task.id, entry.task.spec.name, status.reason);
  save(entry);
  if (status.result == "finished" && status.step_s > 0)
    store_.save_profile(entry.task.command, {status.step_s, status.memory_bytes});
}

std::vector<Dispatcher::TrackedTask*> Dispatcher::residents(const AttachedStage& stage) {
  std::vector<TrackedTask*> found;
  for (auto& [id, entry] : entries_) {
    if (entry.run && entry.run->stage == &stage) found.push_back(&entry);
  }
  return found;
}

void Dispatcher::start(TrackedTask& entry, AttachedStage& stage, double free_bytes) {
  TaskStatus& status = entry.task.status;
  std::vector<int> reserved;
  for (const TrackedTask* other : residents(stage)) reserved.push_back(other->run->lease.slot);
  const std::optional<int> slot = choose_slot(*stage.board(), status.keeper, reserved);
  if (!slot) status.reason = "too many tasks are parked on " + stage.name();
  if (!slot || !claim(entry)) return;
  const auto launch = [&] {
    const double limit_bytes = entry.task.spec.memory_bytes > 0 ? entry.task.spec.memory_bytes : free_bytes;
    return Launch{entry.task, store_.task_folder(entry.task.id), limit_bytes, options_.grace_s,
                  options_.save_s};
  };
  try {
    if (status.run.empty()) {
      // The keeper starts nothing before its offer, so a manager that dies here has begun no unknown run.
      status.run = std::format("{}-{}-{}", stage.info().id.str(), entry.task.id, ++status.runs);
      status.gpu = stage.site().gpu;
      status.keeper = start_keeper(launch());
      save(entry);
    }
  } catch (const std::exception& error) {
    tell_keeper(store_.task_folder(entry.task.id), Message::kEnd);
    return conclude(entry, Outcome{.result = "failed", .reason = error.what()});
  }
  std::optional<Lease> lease = offer_slot(stage.board(), *slot, launch(), status.keeper);
  if (!lease) return;
  entry.run = Run{&stage, std::move(*lease)};
  entry.why_leaving.clear();
  status.place = stage.name();
  log::info("task {} ({}) goes to {}", entry.task.id, entry.task.spec.name, status.place);
  rank(stage, 0);
  describe(entry);
  save(entry);
}

void Dispatcher::order(TrackedTask& entry, Order order, const std::string& reason) {
  if (!entry.run) {
    entry.is_ending = true;
    return tell_keeper(store_.task_folder(entry.task.id),
                       order == Order::kCancel ? Message::kCancel : Message::kEnd);
  }
  Slot& slot = entry.run->shared();
  if (slot.order >= order) return;
  entry.why_leaving = reason;
  slot.order = order;
  entry.run->stage->board()->wake(kOrders);
}

void Dispatcher::describe(TrackedTask& entry) const {
  if (!entry.run) return;
  const Board& board = *entry.run->stage->board();
  const Slot& slot = entry.run->shared();
  TaskStatus& status = entry.task.status;
  status.state = board.state_of(entry.run->lease.slot);
  if (slot.phase > Phase::kCreating || slot.steps > 0) status.steps = slot.steps;
  status.worked_s = std::max(status.worked_s, status.earlier_worked_s + slot.worked_s);
  if (slot.typical_step_s > 0) status.step_s = slot.typical_step_s;
  if (slot.order != Order::kRun) {
    status.reason = "leaving: " + (entry.why_leaving.empty() ? "its keeper ordered it" : entry.why_leaving);
  } else if (board.held) {
    status.reason = "held back, as its stage has spent its slowdown budget";
  } else if (slot.phase == Phase::kStarting && !slot.imperative) {
    status.reason =
        slot.gated ? "it has not called harvest.run, so it is confined to bubbles as in --mode imperative"
                   : "starting";
  } else if (slot.too_slow) {
    status.reason = "its steps outlast the bubbles, so it is frozen between them as in --mode imperative";
  } else if (slot.phase == Phase::kCreating) {
    status.reason = "running its create hook";
  } else if (slot.phase == Phase::kCreated) {
    status.reason = "waiting for a bubble to init in";
  } else if (!slot.gated && slot.typical_step_s > 0 && !step_fits(entry.run->stage->site(), status.step_s)) {
    status.reason = std::format("a step takes {} and its stage's longest bubble is {}",
                                format_seconds(status.step_s), format_seconds(board.longest_s));
  } else {
    status.reason.clear();
  }
}

void Dispatcher::save(TrackedTask& entry) {
  if (!entry.is_ours || entry.task.status == entry.stored) return;
  store_.update(entry.task);
  entry.stored = entry.task.status;
}

// Hosts that share a queue have only the time of day in common.
void Dispatcher::save(StageRecord stage) {
  if (store_.is_shared()) {
    const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
    const double shift_s = now.count() - monotonic_seconds();
    stage.start_s += shift_s;
    for (std::vector<SpanRecord>* spans : {&stage.bubbles, &stage.work}) {
      for (SpanRecord& span : *spans) span = {span.start_s + shift_s, span.end_s + shift_s, span.name};
    }
  }
  store_.save_stage(stage);
}

}  // namespace millrace::harvest
