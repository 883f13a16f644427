// The pool's stages: how they enter the cluster, and how actions and workers' reports move them on.
#include "base/log.h"
#include "base/text.h"
#include "coordinator/pool.h"
#include "coordinator/stage_messages.h"

namespace millrace::coordinator {
namespace {

constexpr int kMostRecentFaults = 20;  // Past this, a worker's stage is unloaded, and tried again later.

bool is_sensible(const StageSpec& stage, const ModelSpec& model) {
  return stage.layers.begin >= 0 && !stage.layers.empty() && stage.layers.end <= model.layers() &&
         std::ranges::count(model.contexts, stage.context_tokens) > 0;
}

}  // namespace

// Records the stages that a joining worker already holds. A loaded stage of a known model is kept, since a
// plan may want it. Any other is unloaded, and counts in the ledger until then.
void Pool::inherit_stages(const Worker& worker) {
  for (const auto& kept : worker.join.stages) {
    const StageId id = ++cluster_.newest_stage;
    Stage& stage = cluster_.stages[id] = {stage_in(*kept->assign, worker.id), StageState::kLoaded};
    stage.id = id;
    stage.takes_memory = true;
    stage.is_inherited = true;
    for (const auto& [model_id, model] : models_) {
      if (stage.model == 0 && model->spec()->fingerprint == kept->fingerprint &&
          is_sensible(stage, *model->spec()))
        stage.model = model_id;
    }
    if (stage.model == 0) change(stage, StageEvent::kUnload);
  }
}

// Gives a new stage of the target its id, and brings one that exists into line with the target.
void Pool::enter(StageSpec& spec) {
  if (spec.id != 0) {
    if (cluster_.live_stage(spec.id) == nullptr) return;
    Stage& stage = cluster_.stages.at(spec.id);
    if (std::exchange(stage.pipeline, spec.pipeline) != spec.pipeline) stale_routes_.insert(spec.model);
    if (static_cast<StageSpec&>(stage) == spec || shrink(stage, spec)) return;
  }
  const auto is_there = [&](const Member& member) { return cluster_.workers.contains(member.worker); };
  spec.id = std::ranges::all_of(spec.members, is_there) ? ++cluster_.newest_stage : 0;
  if (spec.id != 0) cluster_.stages[spec.id] = {spec};
}

// Lowers a serving stage's limits to `smaller` without loading it again, which keeps its prefix cache.
// Returns false if it cannot. This works only in main memory, where KV takes no room until it is used, and
// only if the stage has never used more than the new limits.
bool Pool::shrink(Stage& stage, const StageSpec& smaller) {
  const LanguageModel* model = language_model(stage.model);
  const Member& before = stage.members.front();
  const Member& after = smaller.members.front();
  const bool is_in_main_memory =
      stage.members.size() == 1 && cluster_.workers.at(before.worker).join.device == "cpu";
  const bool is_smaller = smaller.context_tokens == stage.context_tokens &&
                          smaller.kv_blocks <= stage.kv_blocks && smaller.sequences <= stage.sequences &&
                          after.cache_bytes <= before.cache_bytes;
  if (model == nullptr || stage.state != StageState::kServing || stage.is_inherited || !is_in_main_memory ||
      !is_smaller || !model->scheduler().has_stayed_within(stage.id, smaller.kv_blocks, smaller.sequences))
    return false;
  cluster_.send_to_stage(stage.id, wire::ShrinkT{.stage = stage.id,
                                                 .kv_blocks = smaller.kv_blocks,
                                                 .sequences = smaller.sequences,
                                                 .freed_bytes = before.cache_bytes - after.cache_bytes});
  static_cast<StageSpec&>(stage) = smaller;
  stale_routes_.insert(stage.model);
  return true;
}

void Pool::perform(const Action& action) {
  if (cluster_.stages.contains(action.stage)) change(cluster_.stages.at(action.stage), action.event);
}

void Pool::change(Stage& stage, StageEvent event) {
  const std::optional<StageState> next = next_state(kStageTransitions, stage.state, event);
  if (!next) return;
  if (stage.state == StageState::kServing || *next == StageState::kServing) stale_routes_.insert(stage.model);
  stage.state = *next;
  const auto order = [&](const auto& message_for) {
    stage.awaited.clear();
    for (int member = 0; member < std::ssize(stage.members); ++member) {
      stage.awaited.insert(stage.members[member].worker);
      cluster_.workers.at(stage.members[member].worker).send(message_for(member));
    }
  };
  switch (*next) {
    case StageState::kFetching:
      return order([&](int member) {
        return assignment_for(cluster_, *models_.at(stage.model)->spec(), stage, member);
      });
    case StageState::kLoading:
      stage.takes_memory = true;
      return order([&](int) { return wire::LoadT{.stage = stage.id}; });
    case StageState::kUnloading:
      close_links_to(stage.id);
      return order([&](int) { return wire::UnloadT{.stage = stage.id}; });
    case StageState::kGone:
      cluster_.stages.erase(StageId{stage.id});
      return;
    default:
      return;
  }
}

void Pool::close_links_to(StageId stage) {
  for (auto& [id, worker] : cluster_.workers) {
    if (worker.peers.erase(stage) > 0) send_peers(cluster_, worker);
  }
}

void Pool::take_report(Worker& worker, Stage& stage, const wire::StageReportT& report) {
  using wire::StageOutcome;
  if (report.outcome == StageOutcome::Failed && stage.is_live()) {
    note_failure(worker, stage.model, report.error);
    return change(stage, StageEvent::kUnload);
  }
  StageEvent event = StageEvent::kUnloaded;
  if (report.outcome == StageOutcome::Fetched) event = StageEvent::kFetched;
  if (report.outcome == StageOutcome::Loaded) event = StageEvent::kLoaded;
  if (!next_state(kStageTransitions, stage.state, event)) return;
  if (event == StageEvent::kFetched) worker.models.at(stage.model).fetched_bytes += report.fetched_bytes;
  if (event == StageEvent::kLoaded) {
    ModelRecord& record = worker.models.at(stage.model);
    record.failures = 0;
    record.error.clear();
    record.avoided_until_s = 0;
  }
  stage.awaited.erase(worker.id);
  if (stage.awaited.empty()) change(stage, event);
}

// A failed batch makes the stage's sequences start again. A broken group, or too many failures, end the
// stage.
void Pool::stage_faulted(Worker& worker, const Stage& stage, wire::Message& message) {
  if (!stage.is_live()) return;
  ++worker.recent_faults;
  if (const wire::GroupBrokeT* broke = message.AsGroupBroke()) {
    log::warning("{} lost its group: {}", worker.name, broke->error);
    for (const Member& other : stage.members) {
      if (other.worker != worker.id) probe({worker.id, other.worker}, LinkTable::Purpose::kPlanning);
    }
  } else if (worker.recent_faults < kMostRecentFaults) {
    log::warning("{} could not run a batch: {}", worker.name, message.AsStageFailed()->error);
    return models_.at(stage.model)->receive(stage, message);
  } else {
    note_failure(worker, stage.model, "its batches keep failing: " + message.AsStageFailed()->error);
  }
  want_plan();
  perform({stage.id, StageEvent::kUnload});
}

void Pool::announce_plan(ModelId model) {
  std::vector<std::string> holdings;
  for (const StageSpec& stage : target_.models.at(model).stages) {
    std::vector<std::string> names;
    names.reserve(stage.members.size());
    for (const Member& member : stage.members) names.push_back(cluster_.workers.at(member.worker).name);
    holdings.push_back(
        std::format("{} [{}, {})", millrace::join(names, " + "), stage.layers.begin, stage.layers.end));
  }
  cluster_.record({"planned", "", millrace::join(holdings, ", "), model});
  const std::string& choice = target_.models.at(model).reason;
  if (!choice.empty() && cluster_.workers.size() > 1) log::info("this plan is {}", choice);
}

}  // namespace millrace::coordinator
