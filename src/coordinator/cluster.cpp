#include "coordinator/cluster.h"

#include <chrono>

#include "base/log.h"

namespace millrace::coordinator {
namespace {

constexpr std::size_t kMaxEvents = 100;

}  // namespace

const Member* StageSpec::member(WorkerId worker) const {
  const auto found = std::ranges::find(members, worker, &Member::worker);
  return found == members.end() ? nullptr : &*found;
}

Cluster Cluster::snapshot() const {
  Cluster copy{now_s, workers, stages, links, {}, newest_stage};
  for (auto& [id, worker] : copy.workers) worker.session.reset();
  return copy;
}

const Stage* Cluster::live_stage(StageId id) const {
  const auto found = stages.find(id);
  return found != stages.end() && found->second.is_live() ? &found->second : nullptr;
}

std::vector<const Stage*> Cluster::live_stages_of(ModelId model) const {
  std::vector<const Stage*> found;
  for (const auto& [id, stage] : stages) {
    if (stage.model == model && stage.is_live()) found.push_back(&stage);
  }
  return found;
}

bool Cluster::has_member_in(const StageSpec& stage, WorkerState state) const {
  return std::ranges::any_of(stage.members,
                             [&](const Member& member) { return workers.at(member.worker).state == state; });
}

bool Cluster::is_away(const StageSpec& stage) const {
  return has_member_in(stage, WorkerState::kSilent) || has_member_in(stage, WorkerState::kClosed);
}

bool Cluster::is_measured(const Worker& worker, ModelId model) const {
  return worker.models.at(model).is_measured &&
         (worker.join.only_drafts || links.measurements().contains({worker.id, 0}));
}

bool Cluster::has_both_ends(LinkEnds link) const {
  const auto is_present = [&](WorkerId id) { return id == 0 || !workers.at(id).is_absent(); };
  return is_present(link.first) && is_present(link.second);
}

bool Cluster::is_measuring() const {
  for (const auto& [ends, purpose] : links.probes()) {
    if (purpose == LinkTable::Purpose::kPlanning && has_both_ends(ends)) return true;
  }
  for (const auto& [id, worker] : workers) {
    if (worker.is_absent() || now_s >= worker.measuring_until_s) continue;
    for (const auto& [model, record] : worker.models) {
      if (record.is_suited && !record.is_measured && record.failures == 0) return true;
    }
  }
  return false;
}

void Cluster::record(Event event) {
  const bool is_routine =
      event.kind == "joined" || event.kind == "returned" || event.kind == "left" || event.kind == "planned";
  log::write(
      is_routine ? log::Level::kInfo : log::Level::kWarning,
      std::format("{}{}{}: {}", event.worker, event.worker.empty() ? "" : " ", event.kind, event.detail));
  event.time_s = now_s;
  event.unix_s = std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
  if (event.kind == "joined" || event.kind == "returned") departures.erase(event.worker);
  if (event.kind == "lost" || event.kind == "left") departures[event.worker] = event;
  if (departures.size() > cluster::kMaxMachines)
    departures.erase(
        std::ranges::min_element(departures, {}, [](const auto& entry) { return entry.second.unix_s; }));
  events.push_back(std::move(event));
  if (events.size() > kMaxEvents) events.pop_front();
}

}  // namespace millrace::coordinator
