#include "worker/compute.h"

#include <cmath>

#include "base/error.h"
#include "base/log.h"
#include "base/system.h"

namespace millrace::worker {
namespace {

constexpr auto kBlockWait = std::chrono::seconds(10);
constexpr double kSpeedWindowS = 3;  // Of computing, not of the clock.
constexpr double kStuckS = 300;

}  // namespace

Compute::Compute(const Options& options, Send send)
    : send_(std::move(send)),
      idle_(options),
      started_s_(monotonic_seconds()),
      status_s_(started_s_),
      thread_([this] { work(); }) {}

Compute::~Compute() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

void Compute::post(std::function<void()> task) {
  {
    const std::lock_guard lock(mutex_);
    tasks_.push_back(std::move(task));
  }
  wake_.notify_one();
}

void Compute::add(StageId id, Loaded loaded) {
  post([this, id, held = std::make_shared<Loaded>(std::move(loaded))] {
    stages_.try_emplace(id, id, std::move(*held));
    const std::lock_guard lock(mutex_);
    peak_blocks_ = 0;
  });
}

void Compute::remove(StageId id, std::function<void(Loaded)> then) {
  post([this, id, then = std::move(then)] {
    if (auto node = stages_.extract(id)) then(std::move(node.mapped()).retire());
  });
}

void Compute::receive(wire::BatchT batch) {
  post([this, held = std::make_shared<wire::BatchT>(std::move(batch))] {
    const auto stage = stages_.find(held->stage);
    try {
      if (stage != stages_.end()) stage->second.receive(std::move(*held));
    } catch (const Error& error) {
      fail(stage->first, error.what());
    }
  });
}

void Compute::release(wire::ReleaseT release) {
  post([this, sequences = std::move(release.sequences)] {
    for (const wire::Released& released : sequences) {
      const auto stage = stages_.find(released.stage());
      if (stage != stages_.end()) stage->second.release(released.sequence(), released.abandoned());
    }
  });
}

void Compute::set_activation_bits(std::map<StageId, int> bits) {
  post([this, bits = std::move(bits)] { activation_bits_ = bits; });
}

void Compute::set_routed(bool routed) {
  post([this, routed] { idle_.set_routed(routed); });
}

void Compute::work() {
  for (bool ran = false;;) {
    int used_blocks = 0;
    bool awaits_blocks = false;
    for (const auto& [id, stage] : stages_) {
      used_blocks += stage.used_blocks();
      awaits_blocks |= stage.awaits_blocks();
    }

    std::unique_lock lock(mutex_);
    status_.kv_blocks_used = used_blocks;
    peak_blocks_ = std::max(peak_blocks_, used_blocks);
    running_since_s_.reset();
    const auto woken = [this] { return stopping_ || !tasks_.empty(); };
    bool starved = false;
    if (!ran && !woken()) {
      idle_.begin();
      if (awaits_blocks) {
        starved = !wake_.wait_for(lock, kBlockWait, woken);
      } else {
        wake_.wait(lock, woken);
      }
      idle_.end();
    }
    if (stopping_) return;
    running_since_s_ = monotonic_seconds();
    const auto tasks = std::exchange(tasks_, {});
    lock.unlock();

    for (const auto& task : tasks) task();
    ran = false;
    for (auto& [id, stage] : stages_) {
      if (starved && stage.awaits_blocks()) {
        stage.drop_next_run();
        fail(id, "the KV blocks for a batch were never released");
      }
      ran |= run_stage(id, stage);
    }
  }
}

bool Compute::run_stage(StageId id, Stage& stage) {
  try {
    const double start_s = monotonic_seconds();
    std::optional<Run> run = stage.run(activation_bits_);
    if (!run) return false;
    const double seconds = monotonic_seconds() - start_s;
    log::debug("ran {} tokens from {:.4f} s in {:.2f} ms, of which {:.2f} were waits; expected {:.2f}", run->tokens,
               start_s, 1e3 * seconds, 1e3 * run->waited_s, 1e3 * run->expected_s);
    record(*run, seconds);
    if (run->away_s) idle_.expect_return(*run->away_s);
    for (auto& [to, batch] : run->batches) {
      if (to == id) {
        stage.receive(std::move(batch));
      } else {
        send_(to, wire::encode(std::move(batch)));
      }
    }
    for (auto& failure : run->failures) send_(schedule::kCoordinator, wire::encode(std::move(failure)));
    if (!run->results.results.empty()) send_(schedule::kCoordinator, wire::encode(std::move(run->results)));
  } catch (const Error& error) {
    if (stage.has_lost_its_group()) {
      send_(schedule::kCoordinator, wire::encode(wire::LinkLostT{.stage = id, .error = error.what()}));
    } else {
      fail(id, error.what());
    }
  }
  return true;
}

void Compute::record(const Run& run, double seconds) {
  const std::lock_guard lock(mutex_);
  status_.tokens_processed += run.tokens;
  status_.entered_tokens += run.entered_tokens;
  status_.busy_s += seconds;
  for (const auto& [to, batch] : run.batches) {
    for (const auto& pass : batch.passes) sent_[to] += pass->count;
  }
  if (!run.results.results.empty()) sent_[schedule::kCoordinator] += run.tokens;
  const double kept = std::exp(-seconds / kSpeedWindowS);
  recent_expected_s_ = kept * recent_expected_s_ + run.expected_s;
  recent_actual_s_ = kept * recent_actual_s_ + seconds - run.waited_s;
  longest_run_s_ = std::max(longest_run_s_, seconds);
}

void Compute::fail(StageId id, const std::string& error) {
  log::warning("a batch failed: {}", error);
  send_(schedule::kCoordinator, wire::encode(wire::StageFailedT{.stage = id, .error = error}));
}

wire::StatusT Compute::take_status() {
  const harvest::StageActivity activity = idle_.activity();
  const std::lock_guard lock(mutex_);
  wire::StatusT status = status_;
  status_.entered_tokens = 0;
  const double now_s = monotonic_seconds();
  status.uptime_s = now_s - started_s_;
  status.interval_s = now_s - std::exchange(status_s_, now_s);
  for (const auto& [to, tokens] : std::exchange(sent_, {})) status.sent.emplace_back(to, tokens);
  // A tenth of a window at the profiled speed keeps the first few batches from deciding it.
  status.speed = (recent_expected_s_ + kSpeedWindowS / 10) / (recent_actual_s_ + kSpeedWindowS / 10);
  status.harvested_s = activity.harvested_s;
  for (const auto& task : activity.tasks) {
    status.side_tasks.push_back(std::make_unique<wire::SideTaskT>(
        wire::SideTaskT{.name = task.name, .state = task.state, .steps = task.steps}));
  }
  return status;
}

int Compute::peak_blocks() {
  const std::lock_guard lock(mutex_);
  return peak_blocks_;
}

bool Compute::is_stuck() {
  const std::lock_guard lock(mutex_);
  return running_since_s_ && monotonic_seconds() - *running_since_s_ > std::max(kStuckS, 20 * longest_run_s_);
}

}  // namespace millrace::worker
