#include "coordinator/handovers.h"

namespace millrace::coordinator {
namespace {

constexpr double kLongestPreparingS = 40;  // A worker gives up on a drain after 60 s.
constexpr double kLongestVacatingS = 10;

}  // namespace

bool Handovers::must_wait(const Stage& stage, Wait& wait) const {
  LanguageModel* model = find_model_(stage.model);
  if (model == nullptr || !model->scheduler().has_unsaved_work(stage.id)) return false;
  if (!wait.vacating_since_s) {
    if (stores_.is_preparing(stage.model) && cluster_.now_s < wait.since_s + kLongestPreparingS) return true;
    wait.vacating_since_s = cluster_.now_s;
  }
  model->step(schedule::Vacate{stage.id});
  return cluster_.now_s < *wait.vacating_since_s + kLongestVacatingS;
}

std::vector<Action> Handovers::permit(std::vector<Action> actions) {
  const auto ends_service = [&](const Action& action) {
    return action.event == StageEvent::kUnload &&
           cluster_.stages.at(action.stage).state == StageState::kServing;
  };
  std::map<StageId, Wait> earlier = std::exchange(waits_, {});
  std::set<ModelId> waiting;
  for (const Action& action : actions) {
    if (!ends_service(action)) continue;
    const auto known = earlier.extract(action.stage);
    Wait& wait = waits_[action.stage] = known ? known.mapped() : Wait{cluster_.now_s};
    const Stage& stage = cluster_.stages.at(action.stage);
    if (must_wait(stage, wait)) waiting.insert(stage.model);
  }
  // The target has changed, and these stages stay after all.
  for (const auto& [id, wait] : earlier) {
    const Stage* stage = cluster_.live_stage(id);
    if (LanguageModel* model = stage != nullptr ? find_model_(stage->model) : nullptr)
      model->step(schedule::Vacate{id, false});
  }
  std::erase_if(actions, [&](const Action& action) {
    return waiting.contains(cluster_.stages.at(action.stage).model) &&
           (ends_service(action) || action.event == StageEvent::kServe);
  });
  return actions;
}

}  // namespace millrace::coordinator
