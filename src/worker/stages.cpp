#include "worker/stages.h"

#include "base/error.h"
#include "base/log.h"
#include "base/units.h"
#include "worker/group_roles.h"

namespace millrace::worker {

using wire::StageOutcome;

void Stages::add_model(wire::ModelT message) {
  const auto model = std::make_shared<Model>(message.fingerprint);
  const std::uint32_t number = message.model;
  models_[number] = model;
  const auto answer = [this, number, model](const std::shared_ptr<const ModelLoader>& loader,
                                            const std::string& error) {
    if (!models_.contains(number) || models_.at(number) != model) return;
    model->loader = loader;
    wire::MeasuredT measured = loader ? loader->costs() : wire::MeasuredT{.error = error};
    measured.model = number;
    reply_(wire::encode(std::move(measured)));
  };
  // If a stage of this model was kept from an earlier session, its measurements are used again.
  for (const auto& [id, stage] : stages_) {
    if (stage->model.fingerprint == message.fingerprint) return answer(stage->model.loader, {});
  }
  platform_.executor().offload(kDeviceLane, [this, answer, message = std::move(message)]() -> wire::Task {
    try {
      return std::bind_front(answer, platform_.measure(message), "");
    } catch (const std::exception& error) {
      return std::bind_front(answer, nullptr, std::string(error.what()));
    }
  });
}

void Stages::offload(int lane, const StagePointer& stage, std::function<wire::Task()> work) {
  platform_.executor().offload(lane, [this, stage, work = std::move(work)]() -> wire::Task {
    std::string cause;
    try {
      if (!stage->cancelled) return work();
    } catch (const std::exception& error) {
      cause = error.what();
    }
    return [this, stage, cause] { end(stage, stage->cancelled ? "" : cause); };
  });
}

void Stages::assign(wire::AssignT assign) {
  const auto model = models_.find(assign.model);
  if (model == models_.end() || !model->second->loader || holds(assign.stage))
    throw Error("the coordinator assigned a stage twice, or of a model that was not measured");
  if (assign.share && (!wire::share_in(assign.share).is_valid(kMaxGroupMembers) ||
                       assign.members.size() != assign.share->weights.size()))
    throw Error("the coordinator assigned an impossible share");
  const auto stage = std::make_shared<Stage>(assign, *model->second);
  if (assign.share) stage->group = platform_.join_group(assign);
  stage->group_id = assign.stage;
  stages_[assign.stage] = stage;

  const auto on_progress = [this, stage, id = assign.stage](wire::TransferT transfer) {
    transfer.stage = id;
    platform_.executor().post([this, transfer] { reply_(wire::encode(transfer)); });
  };
  const int lane = 1 + kProbeLanes + static_cast<int>(assign.model % kFetchLanes);
  offload(lane, stage, [this, stage, on_progress, assign = std::move(assign)]() -> wire::Task {
    return [this, stage, fetched = stage->model.loader->fetch(assign, stage->cancelled, on_progress)] {
      if (stage->cancelled) return;
      stage->fetched = fetched;
      stage->phase = Stage::Phase::kFetched;
      report(*stage, StageOutcome::Fetched);
    };
  });
}

void Stages::load(StageId id) {
  if (!holds(id) || stages_.at(id)->phase != Stage::Phase::kFetched)
    throw Error("the coordinator asked to load a stage that was not fetched");
  const StagePointer stage = stages_.at(id);
  stage->phase = Stage::Phase::kLoading;
  offload(kDeviceLane, stage, [this, stage, load = std::exchange(stage->fetched.load, {})]() -> wire::Task {
    return [this, stage, loaded = std::make_shared<Loaded>(load(stage->group))] {
      if (!stage->cancelled) return start_serving(stage, std::move(*loaded));
      platform_.executor().offload(kDeviceLane, [this, stage, loaded]() -> wire::Task {
        *loaded = {};
        return [this, stage] { end(stage); };
      });
    };
  });
}

void Stages::start_serving(const StagePointer& stage, Loaded loaded) {
  const wire::AssignT& assign = stage->assign;
  log::info("this worker holds layers [{}, {}): {} of weights ({} fetched) and KV for {} tokens",
            assign.begin, assign.end, format_bytes(assign.weight_bytes), format_bytes(stage->fetched.bytes),
            std::int64_t{assign.kv_blocks} * kKvBlockTokens);
  report(*stage, StageOutcome::Loaded);
  if (assign.share && assign.share->member > 0) return follow(stage, std::move(loaded));
  stage->phase = Stage::Phase::kQueued;
  if (loaded.group) loaded.engine = lead_group(std::move(loaded.engine), loaded.group);
  platform_.compute([id = assign.stage, held = std::make_shared<Loaded>(std::move(loaded))](RunQueue& queue) {
    queue.add(id, std::move(*held));
  });
}

void Stages::follow(const StagePointer& stage, Loaded loaded) {
  stage->phase = Stage::Phase::kFollowing;
  const StageId id = stage->group_id;
  wire::Executor& executor = platform_.executor();
  auto on_step = [this, id, &executor,
                  held = std::make_shared<Loaded>(std::move(loaded))](const wire::StepT& step) {
    const double start_s = executor.now_s();
    const Run run = follow_step(*held, step);
    platform_.meter().record(id, run, executor.now_s() - start_s);
  };
  const auto on_broken = [this, id, &executor](const std::string& cause) {
    executor.post(
        [this, id, cause] { reply_(wire::encode(wire::GroupBrokeT{.stage = id, .error = cause})); });
  };
  stage->group->follow({std::move(on_step), on_broken});
}

void Stages::shrink(const wire::ShrinkT& limits) {
  if (!holds(limits.stage)) return;
  wire::AssignT& assign = stages_.at(limits.stage)->assign;
  assign.kv_blocks = limits.kv_blocks;
  assign.sequences = limits.sequences;
  assign.cache_bytes -= limits.freed_bytes;
  assign.device_bytes -= limits.freed_bytes;
  platform_.compute([limits](RunQueue& queue) { queue.shrink(limits); });
}

void Stages::unload(StageId id) {
  if (!holds(id))
    return reply_(wire::encode(wire::StageReportT{.stage = id, .outcome = StageOutcome::Unloaded}));
  const StagePointer stage = stages_.at(id);
  stage->cancelled = true;
  platform_.leave_group(stage->group_id);
  const auto finish = [this, stage] { end(stage); };
  switch (std::exchange(stage->phase, Stage::Phase::kUnloading)) {
    case Stage::Phase::kFetching:
    case Stage::Phase::kFetched:
      return finish();
    case Stage::Phase::kLoading:  // The load frees what it made, and then ends the stage.
    case Stage::Phase::kUnloading:
      return;
    case Stage::Phase::kQueued:
      return platform_.compute([this, id, finish](RunQueue& queue) {
        queue.remove(id);
        platform_.executor().post(finish);
      });
    case Stage::Phase::kFollowing:
      return platform_.executor().offload(kDeviceLane, [this, stage, finish]() -> wire::Task {
        stage->group->stop_following();
        platform_.meter().forget(stage->group_id);
        return finish;
      });
  }
}

void Stages::report(const Stage& stage, StageOutcome outcome, const std::string& error) const {
  reply_(wire::encode(wire::StageReportT{.stage = stage.assign.stage,
                                         .outcome = outcome,
                                         .error = error,
                                         .fetched_bytes = stage.fetched.bytes}));
}

void Stages::end(const StagePointer& stage, const std::string& error) {
  const auto found = stages_.find(stage->assign.stage);
  if (found == stages_.end() || found->second != stage) return;
  if (!error.empty())
    log::error("cannot load layers [{}, {}): {}", stage->assign.begin, stage->assign.end, error);
  platform_.leave_group(stage->group_id);
  report(*stage, error.empty() ? StageOutcome::Unloaded : StageOutcome::Failed, error);
  stages_.erase(found);
}

void Stages::introduce(wire::JoinT& join) {
  introduced_.clear();
  for (const auto& [id, stage] : stages_) {
    introduced_.push_back(id);
    wire::KeptStageT& kept = *join.stages.emplace_back(std::make_unique<wire::KeptStageT>());
    // A group's stage is not offered for reuse, because a new session dissolves the group.
    if (stage->phase == Stage::Phase::kQueued && !stage->group) kept.fingerprint = stage->model.fingerprint;
    kept.assign = std::make_unique<wire::AssignT>(stage->assign);
    kept.assign->parts.clear();
  }
}

void Stages::renumber(StageId first) {
  models_.clear();
  for (auto& [old_id, stage] : std::exchange(stages_, {})) {
    const StageId id = first + (std::ranges::find(introduced_, old_id) - introduced_.begin());
    platform_.leave_group(stage->group_id);
    if (stage->phase == Stage::Phase::kQueued)
      platform_.compute([old_id, id](RunQueue& queue) { queue.add(id, queue.remove(old_id)); });
    stage->assign.stage = id;
    stages_[id] = std::move(stage);
  }
}

void Stages::cancel_all() {
  for (const auto& [id, stage] : stages_) {
    stage->cancelled = true;
    platform_.leave_group(stage->group_id);
  }
}

Stages::~Stages() {
  for (const auto& [id, stage] : stages_) {
    if (stage->group) stage->group->stop_following();
  }
}

}  // namespace millrace::worker
