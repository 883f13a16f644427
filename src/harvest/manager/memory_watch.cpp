// Holds tasks to their memory, and ends or parks them when a device runs short.
#include <algorithm>
#include <format>
#include <utility>

#include "base/units.h"
#include "harvest/manager/dispatcher.h"
#include "harvest/manager/processes.h"

namespace millrace::harvest {

void Dispatcher::measure_memory(double now_s) {
  pools_[kHost];
  for (const AttachedStage& stage : stages_) {
    if (stage.info().kind == DeviceKind::kCuda) pools_[stage.info().device_id.str()];
  }
  for (auto& [name, pool] : pools_) pool.reading = name == kHost ? read_host_memory() : read_gpu_memory(name);
  for (auto& [id, entry] : entries_) {
    if (entry.run) enforce_caps(entry, descendants(entry.task.status.keeper));
  }
  for (auto& [name, pool] : pools_) relieve(name, now_s);
  for (AttachedStage& stage : stages_) {
    double lent_bytes = 0;
    std::vector<Resident> users;
    for (const TrackedTask* entry : residents(stage)) {
      if (entry->run->shared().order != Order::kRun) continue;
      lent_bytes += entry->run->device_bytes;
      users.push_back({entry->task.id, entry->task.spec.priority, entry->run->device_bytes});
    }
    const auto quota_bytes = static_cast<double>(stage.info().memory_bytes);
    for (const TaskId id : shed(users, quota_bytes > 0 ? lent_bytes - quota_bytes : 0)) {
      order(entries_.at(id), stage.info().kind == DeviceKind::kCuda ? Order::kPark : Order::kEnd,
            std::format("its stage lends only {} of memory", format_bytes(quota_bytes)));
    }
    const auto pool = pools_.find(stage.info().device_id.str());
    const bool measured = pool != pools_.end() && pool->second.reading;
    stage.note_free_memory(measured ? pool->second.reading->total_bytes - pool->second.reading->used_bytes +
                                          lent_bytes
                                    : quota_bytes);
  }
}

void Dispatcher::enforce_caps(TrackedTask& entry, const std::vector<pid_t>& processes) {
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
    if (name == kHost && entry.is_parked()) {
      const double bytes = resident_bytes(descendants(entry.task.status.keeper));
      lent_bytes += bytes;
      settled = settled && !entry.is_ending;
      staying_bytes += entry.is_ending ? 0 : bytes;
      if (!entry.is_ending) users.push_back({id, entry.task.spec.priority, bytes});
    }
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
    order(entries_.at(id), name == kHost ? Order::kEnd : Order::kPark,
          std::format("the {} ran short of memory", name == kHost ? "host" : "GPU"));
  }
}

}  // namespace millrace::harvest
