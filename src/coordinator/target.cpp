#include "coordinator/target.h"

#include "coordinator/memory.h"

namespace millrace::coordinator {
namespace {

using enum StageState;

// Works out the actions for one call of reconcile().
class Reconciler {
 public:
  Reconciler(const Target& target, const Cluster& cluster) : target_(target), cluster_(cluster) {
    for (const auto& [model, wanted] : target.models) {
      for (const StageSpec& stage : wanted.stages) wanted_.insert(stage.id);
      if (!is_intact(wanted, cluster)) continue;
      StageState& least = progress_[model] = kServing;
      for (const StageSpec& stage : wanted.stages) least = std::min(least, cluster.stages.at(stage.id).state);
    }
  }

  std::vector<Action> run() && {
    for (const auto& [id, stage] : cluster_.stages) {
      if (!stage.is_live()) continue;
      if (!wanted_.contains(id)) {
        if (has_been_replaced(stage)) actions_.push_back({id, StageEvent::kUnload});
      } else if (progress_.contains(stage.model)) {
        advance(stage);
      }
    }
    return std::move(actions_);
  }

 private:
  // Whether every stage in the model's target is in `state` or a later one.
  [[nodiscard]] bool has_reached(ModelId model, StageState state) const {
    return progress_.contains(model) && progress_.at(model) >= state;
  }

  // A fetch by a machine that is away does not count, since it may never end.
  [[nodiscard]] bool is_fetching(ModelId model) const {
    const auto is_away = [&](const StageSpec& stage) { return cluster_.is_away(stage); };
    return progress_.contains(model) && !has_reached(model, kFetched) &&
           std::ranges::none_of(target_.models.at(model).stages, is_away);
  }

  [[nodiscard]] bool has_been_replaced(const Stage& unwanted) const {
    if (!target_.models.contains(unwanted.model) || unwanted.state < kLoaded) return true;
    return unwanted.id <= target_.newest_stage && has_reached(unwanted.model, kLoaded);
  }

  void advance(const Stage& stage) {
    const auto may_be_asked = [&](const Member& member) {
      return cluster_.now_s >= cluster_.workers.at(member.worker).models.at(stage.model).retry_s;
    };
    if (stage.state == kPlanned && std::ranges::all_of(stage.members, may_be_asked))
      actions_.push_back({stage.id, StageEvent::kFetch});
    if (stage.state == kFetched) load_or_make_room(stage);
    if (stage.state == kLoaded && has_reached(stage.model, kLoaded))
      actions_.push_back({stage.id, StageEvent::kServe});
  }

  void load_or_make_room(const Stage& stage) {
    bool fits = true;
    for (const Member& member : stage.members) {
      // The ledger does not show this round's actions yet, so each worker gets at most one that changes its
      // memory.
      if (unsettled_.contains(member.worker)) return;
      const Worker& worker = cluster_.workers.at(member.worker);
      if (!(free_memory(cluster_, worker) - charge_for(worker, member)).is_short()) continue;
      fits = false;
      if (has_reached(stage.model, kFetched)) make_room(worker.id, stage.model);
    }
    if (!fits) return;
    actions_.push_back({stage.id, StageEvent::kLoad});
    for (const Member& member : stage.members) unsettled_.insert(member.worker);
  }

  // Unloads one unwanted stage of the worker, preferring a stage of `model`. Another model's stage is spared
  // until that model's new stages have been fetched, which keeps its gap in service short.
  void make_room(WorkerId worker, ModelId model) {
    const Stage* victim = nullptr;
    for (const auto& [id, other] : cluster_.stages) {
      if (!other.takes_memory || other.member(worker) == nullptr || wanted_.contains(id)) continue;
      if (!other.is_live() && other.awaited.contains(worker)) return;  // Room is being made already.
      if (other.is_live() && !is_fetching(other.model) && (victim == nullptr || other.model == model))
        victim = &other;
    }
    if (victim == nullptr) return;
    actions_.push_back({victim->id, StageEvent::kUnload});
    unsettled_.insert(worker);
  }

  const Target& target_;
  const Cluster& cluster_;
  std::set<StageId> wanted_;
  // For each intact target, the state of the stage that is furthest behind.
  std::map<ModelId, StageState> progress_;
  std::set<WorkerId> unsettled_;  // The workers whose memory this round's actions will change.
  std::vector<Action> actions_;
};

}  // namespace

int ModelTarget::context_tokens() const {
  return stages.empty() ? 0 : std::ranges::min(stages, {}, &StageSpec::context_tokens).context_tokens;
}

bool is_intact(const ModelTarget& target, const Cluster& cluster) {
  const auto stays = [&](const StageSpec& stage) {
    return cluster.live_stage(stage.id) != nullptr && !cluster.has_member_in(stage, WorkerState::kDraining);
  };
  return !target.stages.empty() && std::ranges::all_of(target.stages, stays);
}

std::vector<Action> reconcile(const Target& target, const Cluster& cluster) {
  return Reconciler(target, cluster).run();
}

}  // namespace millrace::coordinator
