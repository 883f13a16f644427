#include "worker/run_queue.h"

#include "base/error.h"
#include "base/log.h"
#include "store/store.h"

namespace millrace::worker {
namespace {

// A batch can arrive before the coordinator's release of the KV blocks that it needs. It fails if it has
// waited this long for them.
constexpr double kLongestStarvationS = 10;
// In one turn, a stage saves this many tokens more than it has just computed. A batch that arrives meanwhile
// waits for that.
constexpr int kSavedTokensPerTurn = 128;
constexpr double kBacklogPollS = 0.02;

}  // namespace

void RunQueue::add(StageId id, Loaded loaded) {
  Stage& stage = stages_[id];
  if (loaded.embed) {
    stage.jobs = std::make_unique<EmbedRunner>(id, std::move(loaded));
  } else if (loaded.drafting) {
    stage.jobs = std::make_unique<DraftRunner>(id, std::move(loaded), now_s_);
  } else {
    stage.runner = std::make_unique<StageRunner>(id, std::move(loaded), now_s_);
  }
}

Loaded RunQueue::remove(StageId id) {
  Stage stage = std::move(stages_.extract(id).mapped());
  meter_.forget(id);
  batch_share_.forget(id);
  return stage.runner ? std::move(*stage.runner).retire() : std::move(*stage.jobs).retire();
}

void RunQueue::with_runner(StageId id, const std::function<void(StageRunner&)>& work) {
  const auto found = stages_.find(id);
  if (found == stages_.end() || !found->second.runner) return;
  try {
    work(*found->second.runner);
  } catch (const Error& error) {
    report_failure(id, error.what());
  }
}

void RunQueue::shrink(const wire::ShrinkT& limits) {
  with_runner(limits.stage, [&](StageRunner& runner) { runner.shrink(limits.kv_blocks, limits.sequences); });
}

void RunQueue::receive(wire::BatchT batch) {
  with_runner(batch.stage, [&](StageRunner& runner) { runner.receive(std::move(batch)); });
}

template <typename Runner, typename Job>
void RunQueue::give_job(Job job) {
  if (!stages_.contains(job.stage)) return;
  if (auto* runner = dynamic_cast<Runner*>(stages_.at(job.stage).jobs.get())) runner->receive(std::move(job));
}

void RunQueue::receive(wire::EmbedT job) { give_job<EmbedRunner>(std::move(job)); }

void RunQueue::receive(wire::DraftT order) { give_job<DraftRunner>(std::move(order)); }

void RunQueue::release(const wire::ReleaseT& release) {
  for (const wire::Released& released : release.sequences) {
    with_runner(released.stage(), [&](StageRunner& runner) {
      runner.release(released.sequence(), released.abandoned());
      meter_.set_used_blocks(released.stage(), runner.used_blocks());
      // The stage may be unloaded next.
      save(released.stage(), runner, 0);
    });
  }
}

void RunQueue::receive(const wire::SaveT& save) {
  with_runner(save.stage, [&](StageRunner& runner) { runner.receive(save); });
}

bool RunQueue::restore(StageId id, const std::function<void(StageRunner&)>& work) {
  bool is_done = false;
  with_runner(id, [&](StageRunner& runner) {
    try {
      work(runner);
      is_done = true;
    } catch (const InputError& error) {
      log::debug("a sequence cannot be restored: {}", error.what());
    }
  });
  return is_done;
}

void RunQueue::save_with(std::function<void(StageId, Saves)> on_saves,
                         const std::atomic<std::int64_t>* backlog_bytes) {
  on_saves_ = std::move(on_saves);
  backlog_bytes_ = backlog_bytes;
}

// Returns whether there was anything to hand over.
bool RunQueue::save(StageId id, StageRunner& runner, int tokens) {
  if (!runner.has_saves()) return false;
  const bool is_backed_up = *backlog_bytes_ > store::kUsualBacklogBytes;
  Saves saves = runner.save(is_backed_up ? 0 : tokens + kSavedTokensPerTurn);
  if (runner.has_saves()) wake_at(now_s_() + kBacklogPollS);
  if (saves.segments.empty() && saves.finished.empty()) return false;
  on_saves_(id, std::move(saves));
  return true;
}

void RunQueue::set_occupancy(const wire::OccupancyT& occupancy) {
  if (stages_.contains(occupancy.stage)) stages_.at(occupancy.stage).has_requests = occupancy.has_requests;
}

bool RunQueue::has_requests() const {
  return std::ranges::any_of(stages_, [](const auto& entry) { return entry.second.has_requests; });
}

bool RunQueue::run_turns() {
  wake_s_.reset();
  bool has_run = false;
  for (auto& [id, stage] : stages_) has_run |= stage.has_work() && take_turn(id, stage);
  if (has_run) return true;
  for (auto& [id, stage] : stages_)
    with_runner(id, [&, id = id](StageRunner& runner) { has_run |= save(id, runner, 0); });
  return has_run;
}

bool RunQueue::take_turn(StageId id, Stage& stage) try {
  const double start_s = now_s_();
  const bool is_awaited = stage.is_awaited();
  const bool is_under_way = stage.runner && stage.runner->is_running();
  if (const double turn_s = batch_share_.turn_s(id); !is_awaited && !is_under_way && start_s < turn_s) {
    wake_at(turn_s);
    return false;
  }
  std::optional<Run> run = stage.runner ? run_batch(stage) : stage.jobs->run();
  if (!run) return false;
  const double end_s = now_s_();
  // Embedding and draft models have no profile, so their runs count as taking exactly the expected time.
  if (stage.jobs) run->expected_s = end_s - start_s;
  log::debug("ran {} tokens from {:.4f} s in {:.2f} ms, of which {:.2f} were waits; expected {:.2f}",
             run->tokens, start_s, 1e3 * (end_s - start_s), 1e3 * run->waited_s, 1e3 * run->expected_s);
  meter_.record(id, *run, end_s - start_s);
  if (is_awaited) {
    batch_share_.note_awaited_run(id, end_s, run->away_s.value_or(0));
  } else {
    batch_share_.note_batch_run(start_s, end_s);
  }
  if (stage.runner) meter_.set_used_blocks(id, stage.runner->used_blocks());
  pass_on(id, stage, *run);
  if (stage.runner) save(id, *stage.runner, run->tokens);
  return true;
} catch (const Error& error) {
  report_failure(id, error.what());
  return true;
}

std::optional<Run> RunQueue::run_batch(Stage& stage) {
  const std::optional<double> starved_since_s = std::exchange(stage.starved_since_s, {});
  std::optional<Run> run = stage.runner->run(activation_bits_);
  if (run || !stage.runner->awaits_blocks()) return run;
  const double since_s = starved_since_s.value_or(now_s_());
  if (now_s_() >= since_s + kLongestStarvationS) {
    stage.runner->drop_next_run();
    throw Error("the KV blocks for a batch were never released");
  }
  stage.starved_since_s = since_s;
  wake_at(since_s + kLongestStarvationS);
  return std::nullopt;
}

void RunQueue::pass_on(StageId id, Stage& stage, Run& run) const {
  if (run.away_s) handlers_.expect_return(*run.away_s);
  for (auto& [to, batch] : run.batches) {
    if (to == id) {
      stage.runner->receive(std::move(batch));
    } else {
      handlers_.send(to, wire::encode(std::move(batch)));
    }
  }
  for (auto& failure : run.failures) handlers_.send(schedule::kCoordinator, wire::encode(std::move(failure)));
  if (run.answer) handlers_.send(schedule::kCoordinator, std::move(*run.answer));
  if (!run.results.results.empty())
    handlers_.send(schedule::kCoordinator, wire::encode(std::move(run.results)));
}

void RunQueue::report_failure(StageId id, const std::string& error) const {
  const Stage& stage = stages_.at(id);
  if (stage.runner) stage.runner->distrust_sequences();
  if (stage.runner && stage.runner->has_lost_its_group())
    return handlers_.send(schedule::kCoordinator,
                          wire::encode(wire::GroupBrokeT{.stage = id, .error = error}));
  log::warning("a batch failed: {}", error);
  handlers_.send(schedule::kCoordinator, wire::encode(wire::StageFailedT{.stage = id, .error = error}));
}

}  // namespace millrace::worker
