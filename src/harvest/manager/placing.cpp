// Describes stages and tasks to the placement policy, and does what it decides.
#include <algorithm>
#include <cmath>
#include <format>

#include "harvest/client/checkpoint.h"
#include "harvest/manager/dispatcher.h"

namespace millrace::harvest {
namespace {

constexpr double kFairnessS = 20;
constexpr double kGatherS = 2;
// How long a task's steps may fail to fit its stage before the task is moved.
constexpr double kPatienceS = 10;
constexpr double kCourtesyS = 5;  // How long a task in a shared queue is left to hosts with an empty stage.

}  // namespace

void Dispatcher::rank(AttachedStage& stage, double elapsed_s) {
  std::vector<TrackedTask*> tasks = residents(stage);
  for (TrackedTask* entry : tasks) {
    Run& run = *entry->run;
    const double worked_s = run.shared().worked_s;
    run.recent_work_s *= std::exp(-elapsed_s / kFairnessS);
    run.recent_work_s += worked_s - std::exchange(run.ranked_worked_s, worked_s);
  }
  std::ranges::stable_sort(tasks, {}, [](const TrackedTask* entry) {
    return std::pair(-static_cast<std::int64_t>(entry->task.spec.priority), entry->run->recent_work_s);
  });
  for (int rank = 0; const TrackedTask* entry : tasks) entry->run->shared().rank = rank++;
}

Request Dispatcher::request(const TrackedTask& entry) {
  const auto& [spec, status] = std::tie(entry.task.spec, entry.task.status);
  const double measured_bytes = std::max(status.memory_bytes, entry.hint.memory_bytes);
  const double step_s = status.step_s > 0 ? status.step_s : entry.hint.step_s;
  return {.priority = spec.priority,
          .memory_bytes = spec.memory_bytes > 0 ? spec.memory_bytes : measured_bytes,
          .step_s = spec.imperative || (entry.run && entry.run->shared().too_slow) ? 0 : step_s,
          .step_is_hint = status.step_s == 0,
          .stage = spec.stage < 0 ? std::nullopt : std::optional(spec.stage),
          .gpu = status.run.empty() ? std::nullopt : std::optional(status.gpu)};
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
    for (TrackedTask* entry : residents(stage))
      order(*entry, Order::kPark, "another stage began to use its GPU");
  }
  // A stage waits briefly for the rest of its job, or the first to attach would be given every task. The wait
  // is bounded, since the rest may be on other hosts.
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
  std::vector<TrackedTask*> queue;
  for (auto& [id, entry] : entries_) {
    if (!entry.run && entry.task.status.state != "stopped" && !entry.is_ending) queue.push_back(&entry);
  }
  std::ranges::stable_sort(queue, std::greater(),
                           [](const TrackedTask* entry) { return entry->task.spec.priority; });
  std::vector<Site> sites;
  const auto look_again = [&] {
    sites.clear();
    for (const AttachedStage& stage : stages_) sites.push_back(site(stage));
  };
  look_again();
  move_misfits(sites);
  for (TrackedTask* entry : queue) {
    const Placement placement = place(request(*entry), sites);
    TaskStatus& status = entry->task.status;
    status.reason =
        status.evicted.empty() ? placement.reason : std::format("{}; {}", status.evicted, placement.reason);
    if (!placement.site) continue;
    const bool is_crowded = !sites[*placement.site].residents.empty();
    if (!entry->is_ours && is_crowded && ticked_s_ < entry->seen_s + kCourtesyS) continue;
    if (placement.evict.empty()) {
      start(*entry, *std::next(stages_.begin(), std::ptrdiff_t(*placement.site)),
            sites[*placement.site].free_bytes);
      look_again();
      continue;
    }
    for (const TaskId id : placement.evict)
      order(entries_.at(id), Order::kPark, "a task of higher priority needed its place");
    sites[*placement.site].closed = "it is making room for another task";
  }
}

void Dispatcher::move_misfits(const std::vector<Site>& sites) {
  const bool queued = std::ranges::any_of(entries_, [](const auto& one) { return !one.second.run; });
  auto site = sites.begin();
  for (const AttachedStage& stage : stages_) {
    for (TrackedTask* entry : residents(stage)) {
      describe(*entry);
      const Request wanted = request(*entry);
      if (wanted.step_is_hint || step_fits(*site, wanted.step_s)) {
        entry->run->fitted_s = ticked_s_;
        continue;
      }
      const bool settled_in = entry->run->shared().worked_s > 5 * wanted.step_s;
      if (settled_in && ticked_s_ - entry->run->fitted_s < kPatienceS) continue;

      // A task that does not fit stays unless it has a better place, or holds a place that another task
      // wants. Parking makes it save, and only from a save can it go on with another GPU.
      Request anywhere = wanted;
      if (Checkpoint(store_.task_folder(entry->task.id)).exists()) anywhere.gpu.reset();
      const Placement elsewhere = place(anywhere, sites);
      const bool changes_gpu = elsewhere.site && sites[*elsewhere.site].gpu != site->gpu;
      const bool in_the_way = queued && std::ssize(site->residents) >= site->capacity;
      if ((elsewhere.site && !sites[*elsewhere.site].bubbles.empty()) || in_the_way) {
        order(*entry, changes_gpu ? Order::kEnd : Order::kPark, "its steps did not fit its stage's bubbles");
      }
    }
    ++site;
  }
}

}  // namespace millrace::harvest
