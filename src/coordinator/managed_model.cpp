#include "coordinator/managed_model.h"

#include <nlohmann/json.hpp>

#include "base/text.h"
#include "coordinator/describe.h"

namespace millrace::coordinator {

using Verdict = ModelTarget::Verdict;

std::vector<const Stage*> ManagedModel::usable_stages(bool with_draining) const {
  const Cluster& cluster = pool_.cluster;
  // A draining worker keeps serving until its replacement is ready. If the planner found no replacement, the
  // worker gets no new requests.
  const bool is_awaited = with_draining && target().verdict == Verdict::kPlaced;
  std::vector<const Stage*> stages = cluster.live_stages_of(id_);
  std::erase_if(stages, [&](const Stage* stage) {
    return stage->state != StageState::kServing || cluster.is_away(*stage) ||
           (!is_awaited && cluster.has_member_in(*stage, WorkerState::kDraining));
  });
  return stages;
}

void ManagedModel::set_usable_context(int tokens, bool needs_draining_worker) {
  usable_context_ = tokens;
  needs_draining_worker_ = needs_draining_worker;
  announced_context_ = std::max(announced_context_, tokens);
  if (!is_whole()) return;
  if (!needs_draining_worker) missing_.clear();
  whole_at_s_ = held_up_s_;
}

Demand ManagedModel::demand() const {
  Demand demand{.last_used_s = last_used_s_,
                .announced_context = announced_context_,
                .usable_context = needs_draining_worker_ ? 0 : usable_context_};
  add_demand(demand);
  return demand;
}

void ManagedModel::tick() {
  if (has_requests()) last_used_s_ = pool_.cluster.now_s;
  follow_load();
  if (is_whole()) return;
  if (!is_loading()) held_up_s_ += wire::kTickS;
  if (has_requests()) refuse_overdue();
}

bool ManagedModel::is_loading() const {
  const Cluster& cluster = pool_.cluster;
  if (!is_intact(target(), cluster)) return false;
  bool has_more_to_do = false;
  for (const StageSpec& stage : target().stages) {
    const bool is_ready = cluster.stages.at(stage.id).state >= StageState::kLoaded;
    const auto has_failed = [&](const Member& member) {
      return cluster.workers.at(member.worker).models.at(id_).failures > 0;
    };
    if (cluster.is_away(stage) || (!is_ready && std::ranges::any_of(stage.members, has_failed))) return false;
    has_more_to_do |= !is_ready;
  }
  return has_more_to_do;
}

std::set<std::string> ManagedModel::absent_workers() const {
  std::set<std::string> names = missing_;
  for (const Stage* stage : pool_.cluster.live_stages_of(id_)) {
    for (const Member& member : stage->members) {
      const Worker& worker = pool_.cluster.workers.at(member.worker);
      if (worker.is_absent()) names.insert(worker.name);
    }
  }
  return names;
}

std::string ManagedModel::latest_failure() const {
  for (const auto& [id, worker] : pool_.cluster.workers) {
    const ModelRecord& record = worker.models.at(id_);
    if (record.failures > 0)
      return std::format("{} cannot load the model, and keeps trying: {}", worker.name, record.error);
  }
  return {};
}

std::string ManagedModel::obstacle() const {
  std::vector<std::string> causes;
  if (const std::set<std::string> absent = absent_workers(); !absent.empty())
    causes.push_back(std::format("{} {} missing", join({absent.begin(), absent.end()}, " and "),
                                 absent.size() > 1 ? "are" : "is"));
  if (usable_context_ > 0)
    causes.push_back(std::format("the cluster has memory for only {} of its {} tokens of context",
                                 usable_context_, announced_context_));
  if (std::string failure = latest_failure(); !failure.empty()) causes.push_back(std::move(failure));
  if (target().verdict != Verdict::kPlaced && !target().reason.empty()) causes.push_back(target().reason);
  if (causes.empty())
    return announced_context_ > 0 ? "no route covers every layer; replanning" : "measuring the workers";
  return join(causes, "; ");
}

bool ManagedModel::has_waited_too_long(double since_s) const {
  const double waited_s = held_up_s_ - std::max(since_s, whole_at_s_);
  if (waited_s > pool_.options.max_wait_s) return true;
  if (announced_context_ > 0 || waited_s <= pool_.options.first_wait_s) return false;
  const bool is_hopeless = target().verdict == Verdict::kUnfit || !latest_failure().empty();
  return is_hopeless && absent_workers().empty() && !pool_.cluster.is_measuring();
}

Health ManagedModel::health() const {
  if (is_whole()) return {ModelState::kServing, is_loading() ? "workers are preparing a new plan" : ""};
  if (usable_context_ > 0) return {.state = ModelState::kServing, .detail = obstacle(), .is_reduced = true};
  if (is_loading()) return {ModelState::kLoading, "workers are loading their layers"};
  if (target().verdict == Verdict::kAsleep) return {ModelState::kSleeping, target().reason};
  if (!absent_workers().empty() || !latest_failure().empty()) return {ModelState::kUnavailable, obstacle()};
  if (target().verdict == Verdict::kUnfit)
    return {ModelState::kUnavailable, obstacle(), !pool_.cluster.is_measuring()};
  return {announced_context_ > 0 ? ModelState::kLoading : ModelState::kWaiting, obstacle()};
}

Json ManagedModel::describe_common() const {
  static constexpr std::array kNames = {"waiting", "loading", "serving", "sleeping", "unavailable"};
  const Health now = health();
  return {{"model_hash", spec_->listing->hash},
          {"state", kNames[static_cast<int>(now.state)]},
          {"detail", now.detail},
          {"layers", spec_->layers()},
          {"context", context_tokens()},
          {"usable_context", usable_context_},
          {"nodes", describe_nodes(pool_.cluster, id_, target())},
          {"absent", describe_absent(pool_.cluster, missing_)},
          {"links", Json::array()},
          {"events", describe_events(pool_.cluster, id_)}};
}

}  // namespace millrace::coordinator
