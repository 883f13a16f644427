#include "coordinator/pool.h"

namespace millrace::coordinator {
namespace {

// While requests wait that cannot be served, the planner tries again this often, since another model may have
// become idle or an absent machine may no longer be worth waiting for.
constexpr double kRetryIntervalS = 2;
// How often busy models have the workers divided anew, to follow shifts in demand.
constexpr double kDivisionIntervalS = 30;
// The longest that a plan waits for measurements of arriving workers. The second limit applies while a model
// that has been served cannot serve its announced context.
constexpr double kLongestSettlingS = 60;
constexpr double kLongestSettlingInRepairS = 8;
constexpr double kRejoinS = 3;  // Workers of an earlier coordinator all retry within this time.
// --wait-for gives up on the rest once no worker has joined for this long.
constexpr double kWaitForPatienceS = 60;

}  // namespace

Pool::Pool(wire::Executor& executor, PoolOptions options, Searches searches)
    : executor_(executor), options_(std::move(options)), searches_(std::move(searches)) {
  // Stage ids start at random, so that a late message about an earlier coordinator's stage matches none here.
  cluster_.newest_stage = executor.random_id() % (1U << 31);
}

template <typename Kind, typename... More>
Kind& Pool::add(std::shared_ptr<const ModelSpec> spec, More... more) {
  const ModelId id = ++newest_model_;
  auto owned = std::make_unique<Kind>(PoolContext{executor_, options_, cluster_, target_, stores_}, id,
                                      std::move(spec), std::move(more)...);
  Kind& model = *owned;
  models_[id] = std::move(owned);
  target_.models[id] = {};
  for (auto& [worker_id, worker] : cluster_.workers) introduce(id, worker);
  want_plan();
  return model;
}

LanguageModel& Pool::add_language_model(std::shared_ptr<const ModelSpec> spec,
                                        std::shared_ptr<const ModelSpec> draft) {
  return add<LanguageModel>(std::move(spec), draft ? &add<DraftModel>(std::move(draft)) : nullptr);
}

EmbeddingModel& Pool::add_embedding_model(std::shared_ptr<const ModelSpec> spec) {
  return add<EmbeddingModel>(std::move(spec));
}

void Pool::remove(const ServedModel& model) {
  const ModelId id =
      std::ranges::find_if(models_, [&](const auto& entry) { return entry.second.get() == &model; })->first;
  const DraftModel* draft = language_model(id) != nullptr ? language_model(id)->draft_model() : nullptr;
  models_.erase(id);
  target_.models.erase(id);
  for (auto& [worker_id, worker] : cluster_.workers) {
    worker.models.erase(id);
    worker.send(wire::DropModelT{.model = id});
  }
  if (draft != nullptr) return remove(*draft);
  want_plan();
  settle();
}

LanguageModel* Pool::language_model(ModelId id) const {
  return models_.contains(id) ? dynamic_cast<LanguageModel*>(models_.at(id).get()) : nullptr;
}

void Pool::tick() {
  cluster_.now_s += wire::kTickS;
  for (auto next = cluster_.workers.begin(); next != cluster_.workers.end();) tick_worker((next++)->second);
  // A stage that has failed is tried again after a delay. No message marks the delay's end, so each tick
  // checks.
  const auto is_delayed = [](const auto& entry) { return entry.second.state == StageState::kPlanned; };
  if (!stale_routes_.empty() || handovers_.is_waiting() || std::ranges::any_of(cluster_.stages, is_delayed))
    settle();
  for (const auto& [id, model] : models_) model->tick();
  tend_links();
  look_for_reasons_to_plan();
  plan_if_due();
}

void Pool::settle() {
  for (std::vector<Action> actions; !(actions = handovers_.permit(reconcile(target_, cluster_))).empty();) {
    std::set<ModelId> replanned;
    for (const Action& action : actions) {
      if (action.event == StageEvent::kServe) replanned.insert(cluster_.stages.at(action.stage).model);
      perform(action);
    }
    for (const ModelId model : replanned) announce_plan(model);
  }
  for (const ModelId id : std::exchange(stale_routes_, {})) {
    if (models_.contains(id)) models_.at(id)->reroute();
    may_have_links_to_review_ = true;
  }
  plan_if_due();
}

void Pool::want_plan() { plan_wanted_s_ = plan_wanted_s_.value_or(cluster_.now_s); }

void Pool::want_review(ModelId model, bool may_grow) {
  review_.models.insert(model);
  if (may_grow) review_.growing.insert(model);
  want_plan();
}

void Pool::look_for_reasons_to_plan() {
  int language_models = 0;
  bool is_under_load = false;
  for (const auto& [id, model] : models_) {
    if (model->wants_review()) want_review(id, false);
    if (const LanguageModel* language = language_model(id)) {
      ++language_models;
      is_under_load |= language->is_under_load();
    }
    if (is_planning_ || !model->has_requests()) continue;
    const ModelTarget& target = target_.models.at(id);
    const bool is_unserved = !model->is_whole() || target.verdict != ModelTarget::Verdict::kPlaced;
    // A sleeping model that has just been asked for is not kept waiting.
    const bool has_just_woken = target.verdict == ModelTarget::Verdict::kAsleep &&
                                !std::exchange(target_.models.at(id).is_awaited, true);
    if (has_just_woken || (is_unserved && cluster_.now_s >= planned_s_ + kRetryIntervalS)) want_plan();
  }
  if (language_models > 1 && is_under_load && cluster_.now_s >= divided_s_ + kDivisionIntervalS) {
    review_.redivides = true;
    want_plan();
  }
}

std::string Pool::awaited_workers() const {
  int ready = 0;
  double last_join_s = 0;
  for (const auto& [id, worker] : cluster_.workers) {
    ready += worker.state == WorkerState::kActive && cluster_.links.has(id) ? 1 : 0;
    last_join_s = std::max(last_join_s, worker.state_since_s);
  }
  if (ready == 0 || (ready < options_.wait_for && cluster_.now_s < last_join_s + kWaitForPatienceS))
    return std::format("waiting for workers: {} of {} are ready", ready, options_.wait_for);
  const bool has_inherited =
      std::ranges::any_of(cluster_.stages, [](const auto& entry) { return entry.second.is_live(); });
  return has_inherited && cluster_.now_s < last_join_s + kRejoinS ? "waiting for the other workers to rejoin"
                                                                  : "";
}

void Pool::plan_if_due() {
  if (!plan_wanted_s_ || is_planning_) return;
  if (!has_formed_) {
    const std::string awaited = awaited_workers();
    for (auto& [id, target] : target_.models) target.reason = awaited;
    if (!awaited.empty()) return;
  }
  if (cluster_.is_measuring()) {
    const bool is_repair = std::ranges::any_of(
        models_, [](const auto& entry) { return entry.second->has_served() && !entry.second->is_whole(); });
    if (cluster_.now_s < *plan_wanted_s_ + (is_repair ? kLongestSettlingInRepairS : kLongestSettlingS))
      return;
  }
  has_formed_ = true;
  is_planning_ = true;
  plan_wanted_s_.reset();
  if (review_.redivides) divided_s_ = cluster_.now_s;
  Situation situation{cluster_.snapshot(), {}, target_, std::exchange(review_, {}), options_.local_workers};
  for (const auto& [id, model] : models_) situation.models[id] = {model->spec(), model->demand()};
  tasks_.offload(
      kPlanningLane, [this, searches = searches_, situation = std::move(situation)]() -> wire::Task {
        return [this, target = plan_target(situation, searches)]() mutable { adopt(std::move(target)); };
      });
}

// Takes the planner's result. The cluster may have changed while the planner was at work. If a change has
// made a model's target unreachable, reconcile() does not pursue it, and that change has already asked for a
// new plan.
void Pool::adopt(Target target) {
  is_planning_ = false;
  planned_s_ = cluster_.now_s;
  target_.newest_stage = target.newest_stage;
  for (auto& [id, wanted] : target.models) {
    if (!models_.contains(id)) continue;
    for (StageSpec& stage : wanted.stages) enter(stage);
    const ModelTarget before = std::exchange(target_.models.at(id), wanted);
    if (LanguageModel* language = language_model(id)) language->keep_open_conversations();
    if (before.verdict != wanted.verdict) stale_routes_.insert(id);
    if (wanted.verdict != ModelTarget::Verdict::kUnfit || before.reason == wanted.reason) continue;
    cluster_.record({"failed", "", wanted.reason, id});
    for (const Stage* stage : cluster_.live_stages_of(id)) {
      if (!cluster_.has_member_in(*stage, WorkerState::kDraining)) continue;
      cluster_.record({"draining", cluster_.workers.at(stage->leader()).name,
                       std::format("no other worker can take layers [{}, {}), so the model stops being "
                                   "served once its running requests have ended",
                                   stage->layers.begin, stage->layers.end),
                       id});
    }
  }
  settle();
}

}  // namespace millrace::coordinator
