#include "harvest/manager/dispatcher.h"

#include <sys/wait.h>

#include <cmath>

#include "base/error.h"
#include "base/log.h"
#include "base/system.h"
#include "base/units.h"
#include "harvest/manager/keeper.h"
#include "harvest/manager/processes.h"

namespace millrace::harvest {
namespace {

const std::string kHost = "cpu";
constexpr double kFairnessS = 20;
constexpr double kGatherS = 2;
constexpr double kPatienceS = 10;  // Before a task that used to fit its stage is moved.
constexpr int kMostLostKeepers = 3;

}  // namespace

Dispatcher::Dispatcher(Store& store, const ManagerOptions& options) : store_(store), options_(options) {
  recover();
  read_store();
}

void Dispatcher::recover() {
  for (Task& task : store_.unfinished_tasks(0)) {
    if (task.status.run.empty()) continue;
    const fs::path folder = store_.task_folder(task.id);
    if (keeper_is_alive(folder)) log::info("waiting for task {} to leave, as its manager did", task.id);
    while (keeper_is_alive(folder)) usleep(20'000);
    Entry entry{.task = std::move(task)};
    conclude(entry, read_outcome(folder));
  }
  for (StageRecord& stage : store_.stages()) {
    if (std::exchange(stage.attached, false)) store_.save_stage(stage);
  }
}

AttachedStage& Dispatcher::attach(Descriptor board_file, pid_t process) {
  AttachedStage& stage = stages_.emplace_back(std::move(board_file), process, options_.slowdown_budget);
  log::info("{} attached", stage.name());
  return stage;
}

void Dispatcher::read_store() {
  for (Task& task : store_.unfinished_tasks(last_read_)) {
    last_read_ = task.id;
    const Profile hint = store_.profile(task.command).value_or(Profile{});
    entries_[last_read_] = {.task = std::move(task), .hint = hint};
  }
  for (const TaskId id : store_.pending_cancels()) {
    const auto found = entries_.find(id);
    if (found == entries_.end()) continue;
    Entry& entry = found->second;
    entry.task.cancelled = true;
    if (entry.run) {
      order(entry, Order::kCancel, "cancelled");
    } else {
      conclude(entry, Outcome{.result = "cancelled", .reason = "cancelled"});
    }
  }
}

void Dispatcher::tick() {
  const double now_s = monotonic_seconds();
  const double elapsed_s = now_s - std::exchange(ticked_s_, now_s);
  reap();
  std::erase_if(entries_, [](const auto& one) { return one.second.stored.state == "stopped"; });
  for (auto stage = stages_.begin(); stage != stages_.end();) {
    stage->govern(now_s);
    rank(*stage, elapsed_s);
    const std::vector<Entry*> tasks = residents(*stage);
    if (stage->ended()) {
      for (Entry* entry : tasks) order(*entry, Order::kEvict, "its stage has ended");
    }
    if (stage->ended() && tasks.empty()) {
      log::info("{} has ended", stage->name());
      const StageRecord record = stage->record();
      stage = stages_.erase(stage);
      store_.save_stage(record);
    } else {
      ++stage;
    }
  }
  if (stages_.empty()) {
    pools_.clear();
  } else {
    measure_memory(now_s);
  }
  if (!draining_) place_queue();
}

void Dispatcher::write_store(bool with_stages) {
  for (auto& [id, entry] : entries_) {
    describe(entry);
    save(entry);
  }
  if (!with_stages) return;
  for (const AttachedStage& stage : stages_) store_.save_stage(stage.record());
}

void Dispatcher::drain() {
  draining_ = true;
  for (auto& [id, entry] : entries_) {
    if (entry.run) order(entry, Order::kEvict, "the manager stopped");
  }
}

bool Dispatcher::has_running_tasks() const {
  return std::ranges::any_of(entries_, [](const auto& one) { return one.second.run.has_value(); });
}

void Dispatcher::reap() {
  for (auto& [id, entry] : entries_) {
    if (!entry.run || waitpid(entry.run->keeper, nullptr, WNOHANG) == 0) continue;
    const Run run = *std::exchange(entry.run, std::nullopt);
    std::optional<Outcome> outcome = read_outcome(store_.task_folder(id));
    run.shared().phase = Phase::kFree;
    run.stage->board()->release_turn_of(run.slot);
    run.stage->board()->wake(~0U);
    if (outcome && outcome->reason.empty()) outcome->reason = run.why_leaving;
    if (outcome) entry.task.status.worked_s = run.earlier_worked_s + outcome->worked_s;
    conclude(entry, outcome);
  }
}

void Dispatcher::conclude(Entry& entry, const std::optional<Outcome>& outcome) {
  TaskStatus& status = entry.task.status;
  if (!outcome) kill_run(status.run);
  status.lost_keepers += outcome ? 0 : 1;
  Outcome end =
      outcome.value_or(Outcome{.result = status.lost_keepers < kMostLostKeepers ? "evicted" : "failed",
                               .reason = "its keeper process was lost"});
  if (end.result == "evicted" && entry.task.cancelled) end.result = end.reason = "cancelled";
  if (end.steps > 0) status.steps = end.steps;
  if (end.step_s > 0) status.step_s = end.step_s;
  status.run.clear();
  log::info("task {} ({}) {}: {}", entry.task.id, entry.task.spec.name, end.result, end.reason);
  if (end.result == "evicted") {
    status.state = "submitted";
    status.place.clear();
    status.evicted = end.reason.empty() ? "the manager stopped" : end.reason;
    status.reason = "evicted because " + status.evicted;
  } else {
    status.state = "stopped";
    status.result = end.result;
    status.reason = end.reason;
  }
  save(entry);
  if (end.result == "finished" && status.step_s > 0) {
    store_.save_profile(entry.task.command, {status.step_s, status.memory_bytes});
  }
}

void Dispatcher::measure_memory(double now_s) {
  pools_[kHost];
  for (const AttachedStage& stage : stages_) {
    if (stage.info().kind == DeviceKind::kCuda) pools_[stage.info().device_id.str()];
  }
  for (auto& [name, pool] : pools_) pool.reading = name == kHost ? read_host_memory() : read_gpu_memory(name);
  for (auto& [id, entry] : entries_) {
    if (entry.run) enforce_caps(entry, descendants(entry.run->keeper));
  }
  for (auto& [name, pool] : pools_) relieve(name, now_s);
  for (AttachedStage& stage : stages_) {
    double lent_bytes = 0;
    std::vector<Resident> users;
    for (const Entry* entry : residents(stage)) {
      if (entry->run->shared().order != Order::kRun) continue;
      lent_bytes += entry->run->device_bytes;
      users.push_back({entry->task.id, entry->task.spec.priority, entry->run->device_bytes});
    }
    const auto quota_bytes = static_cast<double>(stage.info().memory_bytes);
    for (const TaskId id : shed(users, quota_bytes > 0 ? lent_bytes - quota_bytes : 0)) {
      order(entries_.at(id), Order::kEvict,
            std::format("its stage lends only {} of memory", format_bytes(quota_bytes)));
    }
    const auto pool = pools_.find(stage.info().device_id.str());
    const bool measured = pool != pools_.end() && pool->second.reading;
    stage.note_free_memory(measured ? pool->second.reading->total_bytes - pool->second.reading->used_bytes +
                                          lent_bytes
                                    : quota_bytes);
  }
}

void Dispatcher::enforce_caps(Entry& entry, const std::vector<pid_t>& processes) {
  Run& run = *entry.run;
  const TaskSpec& spec = entry.task.spec;
  const StageInfo& stage = run.stage->info();
  const bool on_cpu = stage.kind == DeviceKind::kCpu;
  double host_cap = spec.host_memory_bytes;
  if (on_cpu && spec.memory_bytes > 0 && (host_cap == 0 || spec.memory_bytes < host_cap))
    host_cap = spec.memory_bytes;
  const double before_bytes = std::exchange(run.host_bytes, resident_bytes(processes));
  if (processes.size() > 1 && host_cap > 0 && run.host_bytes > host_cap)
    run.host_bytes = exact_resident_bytes(processes);
  run.shrinking = run.host_bytes < 0.9 * before_bytes;
  if (on_cpu) {
    run.device_bytes = run.host_bytes;
  } else if (const auto pool = pools_.find(stage.device_id.str());
             pool != pools_.end() && pool->second.reading) {
    run.device_bytes = pool->second.reading->bytes_of(processes);
  }
  entry.task.status.memory_bytes = std::max(entry.task.status.memory_bytes, run.device_bytes);
  const auto check = [&](const char* where, double bytes, double cap) {
    if (cap <= 0 || bytes <= cap) return;
    order(entry, Order::kKill,
          std::format("it used {} of {} memory, over its limit of {}", format_bytes(bytes), where,
                      format_bytes(cap)));
  };
  check("host", run.host_bytes, host_cap);
  if (!on_cpu) check("GPU", run.device_bytes, spec.memory_bytes);
}

void Dispatcher::relieve(const std::string& name, double now_s) {
  Pool& pool = pools_.at(name);
  if (!pool.reading) return;
  double lent_bytes = 0;
  double staying_bytes = 0;
  // A peak is not the trainer's if a task is between freeing memory and being seen to, or if the trainer has
  // sent the tasks away in order to use it.
  bool settled = std::ranges::none_of(stages_, [&](const AttachedStage& stage) {
    return stage.board()->suspended && stage.info().device_id.str() == name;
  });
  std::vector<Resident> users;
  for (const auto& [id, entry] : entries_) {
    if (!entry.run || (name != kHost && entry.run->stage->info().device_id.str() != name)) continue;
    const double bytes = name == kHost ? entry.run->host_bytes : entry.run->device_bytes;
    const Slot& slot = entry.run->shared();
    lent_bytes += bytes;
    settled = settled && slot.order == Order::kRun && slot.phase < Phase::kFinished && !entry.run->shrinking;
    if (slot.order != Order::kRun) continue;
    staying_bytes += bytes;
    users.push_back({id, entry.task.spec.priority, bytes});
  }
  if (settled) pool.forecast.observe(now_s, pool.reading->total_bytes, pool.reading->used_bytes - lent_bytes);
  for (const TaskId id : shed(users, staying_bytes - pool.forecast.lendable_bytes())) {
    order(entries_.at(id), Order::kEvict,
          std::format("the {} ran short of memory", name == kHost ? "host" : "GPU"));
  }
}

void Dispatcher::rank(AttachedStage& stage, double elapsed_s) {
  std::vector<Entry*> tasks = residents(stage);
  for (Entry* entry : tasks) {
    Run& run = *entry->run;
    const double worked_s = run.shared().worked_s;
    run.recent_work_s *= std::exp(-elapsed_s / kFairnessS);
    run.recent_work_s += worked_s - std::exchange(run.ranked_worked_s, worked_s);
  }
  std::ranges::stable_sort(tasks, {}, [](const Entry* entry) {
    return std::pair(-static_cast<std::int64_t>(entry->task.spec.priority), entry->run->recent_work_s);
  });
  for (int rank = 0; const Entry* entry : tasks) entry->run->shared().rank = rank++;
}

std::vector<Dispatcher::Entry*> Dispatcher::residents(const AttachedStage& stage) {
  std::vector<Entry*> found;
  for (auto& [id, entry] : entries_) {
    if (entry.run && entry.run->stage == &stage) found.push_back(&entry);
  }
  return found;
}

Request Dispatcher::request(const Entry& entry) {
  const auto& [spec, status] = std::tie(entry.task.spec, entry.task.status);
  const double measured_bytes = std::max(status.memory_bytes, entry.hint.memory_bytes);
  const double step_s = status.step_s > 0 ? status.step_s : entry.hint.step_s;
  return {.priority = spec.priority,
          .memory_bytes = spec.memory_bytes > 0 ? spec.memory_bytes : measured_bytes,
          .step_s = spec.imperative ? 0 : step_s,
          .step_is_hint = status.step_s == 0,
          .stage = spec.stage < 0 ? std::nullopt : std::optional(spec.stage)};
}

Site Dispatcher::site(const AttachedStage& stage) {
  Site site = stage.site();
  site.capacity = options_.tasks_per_stage;
  const std::string device = stage.info().device_id.str();
  const auto quota_bytes = static_cast<double>(stage.info().memory_bytes);
  double quota_left = quota_bytes > 0 ? quota_bytes : INFINITY;
  double pool_left = INFINITY;
  if (const auto pool = pools_.find(device); pool != pools_.end() && pool->second.reading) {
    pool_left = pool->second.forecast.lendable_bytes();
  } else if (stage.info().kind == DeviceKind::kCuda && quota_bytes == 0) {
    site.closed = "NVML cannot read its GPU's memory, and the stage sets no limit of its own";
  }
  for (const auto& [id, entry] : entries_) {
    if (!entry.run || entry.run->stage->info().device_id.str() != device) continue;
    const double bytes = request(entry).memory_bytes;
    pool_left -= bytes;
    if (entry.run->stage != &stage) continue;
    quota_left -= bytes;
    site.residents.push_back({id, entry.task.spec.priority, bytes});
  }
  site.free_bytes = std::min(quota_left, pool_left);
  const auto on_device = [&](const AttachedStage& one) {
    return !one.ended() && one.info().device_id.str() == device;
  };
  if (device != kHost && std::ranges::count_if(stages_, on_device) > 1) {
    site.closed = "it shares its GPU with another stage, whose work may fill its waits";
    for (Entry* entry : residents(stage)) order(*entry, Order::kEvict, "another stage began to use its GPU");
  }
  // Otherwise the first stage to attach would be given every task. The rest may be on other hosts.
  const auto in_job = [&](const AttachedStage& one) {
    return one.info().job.str() == stage.info().job.str();
  };
  if (ticked_s_ - stage.attached_s() < kGatherS &&
      std::ranges::count_if(stages_, in_job) < stage.info().stage_count) {
    site.closed = "its job's other stages are attaching";
  }
  if (stage.ended()) site.closed = "it has ended";
  return site;
}

void Dispatcher::place_queue() {
  std::vector<Entry*> queue;
  for (auto& [id, entry] : entries_) {
    if (!entry.run && entry.task.status.state != "stopped") queue.push_back(&entry);
  }
  std::ranges::stable_sort(queue, std::greater(),
                           [](const Entry* entry) { return entry->task.spec.priority; });
  std::vector<Site> sites;
  const auto survey = [&] {
    sites.clear();
    for (const AttachedStage& stage : stages_) sites.push_back(site(stage));
  };
  survey();
  move_misfits(sites);
  for (Entry* entry : queue) {
    const Placement placement = place(request(*entry), sites);
    TaskStatus& status = entry->task.status;
    status.reason = status.evicted.empty()
                        ? placement.reason
                        : std::format("evicted because {}; {}", status.evicted, placement.reason);
    if (!placement.site) continue;
    if (placement.evict.empty()) {
      start(*entry, *std::next(stages_.begin(), std::ptrdiff_t(*placement.site)),
            sites[*placement.site].free_bytes);
      survey();
      continue;
    }
    for (const TaskId id : placement.evict)
      order(entries_.at(id), Order::kEvict, "a task of higher priority needed its place");
    sites[*placement.site].closed = "it is making room for another task";
  }
}

void Dispatcher::move_misfits(const std::vector<Site>& sites) {
  const bool queued = std::ranges::any_of(entries_, [](const auto& one) { return !one.second.run; });
  auto site = sites.begin();
  for (const AttachedStage& stage : stages_) {
    for (Entry* entry : residents(stage)) {
      describe(*entry);
      const Request wanted = request(*entry);
      if (wanted.step_is_hint || step_fits(*site, wanted.step_s)) {
        entry->run->fitted_s = ticked_s_;
        continue;
      }
      const bool settled_in = entry->run->shared().worked_s > 5 * wanted.step_s;
      if (settled_in && ticked_s_ - entry->run->fitted_s < kPatienceS) continue;

      // Eviction may cost it its progress, so it stays unless it has a better place or holds one that is
      // wanted.
      const Placement elsewhere = place(wanted, sites);
      const bool in_the_way = queued && std::ssize(site->residents) >= site->capacity;
      if ((elsewhere.site && !sites[*elsewhere.site].bubbles.empty()) || in_the_way) {
        order(*entry, Order::kEvict, "its steps did not fit its stage's bubbles");
      }
    }
    ++site;
  }
}

void Dispatcher::start(Entry& entry, AttachedStage& stage, double free_bytes) {
  const std::vector<Entry*> tasks = residents(stage);
  int slot = 0;
  while (std::ranges::any_of(tasks, [&](const Entry* other) { return other->run->slot == slot; })) ++slot;
  TaskStatus& status = entry.task.status;
  status.run = std::format("{}-{}-{}", stage.info().id.str(), entry.task.id, ++status.runs);
  status.place = stage.name();
  status.reason.clear();
  try {
    // Stored first, so that a manager that dies here leaves no run that the next one does not know of.
    save(entry);
    const double limit_bytes = entry.task.spec.memory_bytes > 0 ? entry.task.spec.memory_bytes : free_bytes;
    const Launch launch{
        entry.task, store_.task_folder(entry.task.id), slot, limit_bytes, options_.grace_s, options_.save_s};
    entry.run = Run{&stage, slot, start_keeper(stage.board(), launch), status.worked_s};
    log::info("task {} ({}) starts on {}", entry.task.id, entry.task.spec.name, status.place);
    rank(stage, 0);
  } catch (const std::exception& error) {
    conclude(entry, Outcome{.result = "failed", .reason = error.what()});
  }
}

void Dispatcher::order(Entry& entry, Order order, const std::string& reason) {
  Slot& slot = entry.run->shared();
  if (slot.order >= order) return;
  entry.run->why_leaving = reason;
  slot.order = order;
  entry.run->stage->board()->wake(kOrders);
}

void Dispatcher::describe(Entry& entry) const {
  if (!entry.run) return;
  const Board& board = *entry.run->stage->board();
  const Slot& slot = entry.run->shared();
  TaskStatus& status = entry.task.status;
  status.state = board.state_of(entry.run->slot);
  if (slot.phase > Phase::kCreating || slot.steps > 0) status.steps = slot.steps;
  status.worked_s = entry.run->earlier_worked_s + slot.worked_s;
  if (slot.typical_step_s > 0) status.step_s = slot.typical_step_s;
  if (slot.order != Order::kRun) {
    status.reason =
        "leaving: " + (entry.run->why_leaving.empty() ? "its keeper ordered it" : entry.run->why_leaving);
  } else if (board.held) {
    status.reason = "held back, as its stage has spent its slowdown budget";
  } else if (slot.phase == Phase::kStarting && !slot.imperative) {
    status.reason =
        slot.gated ? "it has not called harvest.run, so it is confined to bubbles as in --mode imperative"
                   : "starting";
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

void Dispatcher::save(Entry& entry) {
  if (entry.task.status == entry.stored) return;
  store_.update(entry.task);
  entry.stored = entry.task.status;
}

}  // namespace millrace::harvest
