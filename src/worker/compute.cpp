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

Compute::Compute(const Options& options)
    : idle_(options), started_s_(monotonic_seconds()), thread_([this] { work(); }) {}

void Compute::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void Compute::post(std::function<void()> task) {
  {
    const std::lock_guard lock(mutex_);
    tasks_.push_back(std::move(task));
  }
  wake_.notify_one();
}

void Compute::add(Account& account, StageId id, Loaded loaded) {
  post([this, &account, id, held = std::make_shared<Loaded>(std::move(loaded))] {
    stages_.emplace(id, Held{&account, StageRunner(id, std::move(*held))});
    accounts_.insert(&account);
    const std::lock_guard lock(mutex_);
    account.peak_blocks_ = 0;
  });
}

void Compute::remove(StageId id, std::function<void(Loaded)> then) {
  post([this, id, then = std::move(then)] {
    if (auto node = stages_.extract(id)) then(std::move(node.mapped().stage).retire());
  });
}

void Compute::receive(wire::BatchT batch) {
  post([this, held = std::make_shared<wire::BatchT>(std::move(batch))] {
    const auto found = stages_.find(held->stage);
    try {
      if (found != stages_.end()) found->second.stage.receive(std::move(*held));
    } catch (const Error& error) {
      fail(*found->second.account, found->first, error.what());
    }
  });
}

void Compute::release(wire::ReleaseT release) {
  post([this, sequences = std::move(release.sequences)] {
    for (const wire::Released& released : sequences) {
      const auto found = stages_.find(released.stage());
      try {
        if (found != stages_.end()) found->second.stage.release(released.sequence(), released.abandoned());
      } catch (const Error& error) {
        fail(*found->second.account, found->first, error.what());
      }
    }
  });
}

void Compute::set_activation_bits(Account& account, std::map<StageId, int> bits) {
  post([&account, bits = std::move(bits)] { account.activation_bits_ = bits; });
}

void Compute::set_routed(Account& account, bool routed) {
  post([this, &account, routed] {
    account.routed_ = routed;
    idle_.set_routed(routed || std::ranges::any_of(accounts_, &Account::routed_));
  });
}

void Compute::embed(Account& account, std::shared_ptr<llama::Embedder> embedder, wire::EmbedT job,
                    std::function<void(wire::EmbeddedT)> then) {
  const bool is_batch = job.is_batch;
  std::function<void()> task = [this, &account, embedder = std::move(embedder), job = std::move(job),
                                then = std::move(then)] {
    const double start_s = monotonic_seconds();
    wire::EmbeddedT embedded{.job = job.job};
    Run run;
    try {
      for (const auto& passage : job.passages) {
        std::ranges::copy(embedder->run(passage->tokens, passage->second),
                          std::back_inserter(embedded.values));
        run.tokens += static_cast<int>(passage->tokens.size());
      }
    } catch (const std::exception& error) {
      embedded.error = error.what();
    }
    run.expected_s = monotonic_seconds() - start_s;
    record(account, run, run.expected_s);
    then(std::move(embedded));
  };
  if (!is_batch) return post(std::move(task));
  post([this, &account, task = std::move(task)] { batch_jobs_.emplace_back(&account, task); });
}

bool Compute::may_run_batch_work(const Account& account) {
  const double turn_s = batch_share_.turn_s(&account);
  if (monotonic_seconds() >= turn_s) return true;
  batch_turn_s_ = std::min(turn_s, batch_turn_s_.value_or(turn_s));
  return false;
}

bool Compute::run_batch_job() {
  if (batch_jobs_.empty() || !may_run_batch_work(*batch_jobs_.front().first)) return false;
  const double start_s = monotonic_seconds();
  batch_jobs_.front().second();
  batch_jobs_.pop_front();
  batch_share_.note_batch_run(start_s, monotonic_seconds());
  return true;
}

void Compute::work() {
  for (bool ran = false;;) {
    std::unique_lock lock(mutex_);
    bool awaits_blocks = false;
    for (Account* account : accounts_) account->status_.kv_blocks_used = 0;
    for (auto& [id, held] : stages_) {
      Account& account = *held.account;
      account.peak_blocks_ =
          std::max(account.peak_blocks_, account.status_.kv_blocks_used += held.stage.used_blocks());
      awaits_blocks |= held.stage.awaits_blocks();
    }
    running_since_s_.reset();
    const auto woken = [this] { return stopping_ || !tasks_.empty(); };
    bool starved = false;
    if (!ran && !woken()) {
      idle_.begin();
      if (batch_turn_s_) {
        wake_.wait_for(lock, std::chrono::duration<double>(*batch_turn_s_ - monotonic_seconds()), woken);
      } else if (awaits_blocks) {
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
    batch_turn_s_.reset();
    ran = run_batch_job();
    for (auto& [id, held] : stages_) {
      if (starved && held.stage.awaits_blocks()) {
        held.stage.drop_next_run();
        fail(*held.account, id, "the KV blocks for a batch were never released");
      }
      ran |= run_stage(id, held);
    }
  }
}

bool Compute::run_stage(StageId id, Held& held) {
  Account& account = *held.account;
  StageRunner& stage = held.stage;
  const bool is_awaited = stage.is_awaited();
  if (!stage.has_work() || (!is_awaited && !stage.is_running() && !may_run_batch_work(account))) return false;
  try {
    const double start_s = monotonic_seconds();
    std::optional<Run> run = stage.run(account.activation_bits_);
    if (!run) return false;
    const double seconds = monotonic_seconds() - start_s;
    log::debug("ran {} tokens from {:.4f} s in {:.2f} ms, of which {:.2f} were waits; expected {:.2f}",
               run->tokens, start_s, 1e3 * seconds, 1e3 * run->waited_s, 1e3 * run->expected_s);
    record(account, *run, seconds);
    if (is_awaited) {
      batch_share_.note_awaited_run(&account, start_s + seconds, run->away_s.value_or(0));
    } else {
      batch_share_.note_batch_run(start_s, start_s + seconds);
    }
    if (run->away_s) idle_.expect_return(*run->away_s);
    for (auto& [to, batch] : run->batches) {
      if (to == id) {
        stage.receive(std::move(batch));
      } else {
        account.send_(to, wire::encode(std::move(batch)));
      }
    }
    for (auto& failure : run->failures)
      account.send_(schedule::kCoordinator, wire::encode(std::move(failure)));
    if (!run->results.results.empty())
      account.send_(schedule::kCoordinator, wire::encode(std::move(run->results)));
  } catch (const Error& error) {
    if (stage.has_lost_its_group()) {
      account.send_(schedule::kCoordinator,
                    wire::encode(wire::LinkLostT{.stage = id, .error = error.what()}));
    } else {
      fail(account, id, error.what());
    }
  }
  return true;
}

void Compute::record(Account& account, const Run& run, double seconds) {
  const std::lock_guard lock(mutex_);
  account.status_.tokens_processed += run.tokens;
  account.status_.entered_tokens += run.entered_tokens;
  account.status_.busy_s += seconds;
  for (const auto& [to, batch] : run.batches) {
    for (const auto& pass : batch.passes) account.sent_[to] += pass->count;
  }
  if (!run.results.results.empty()) account.sent_[schedule::kCoordinator] += run.tokens;
  const double kept = std::exp(-seconds / kSpeedWindowS);
  account.recent_expected_s_ = kept * account.recent_expected_s_ + run.expected_s;
  account.recent_actual_s_ = kept * account.recent_actual_s_ + seconds - run.waited_s;
  longest_run_s_ = std::max(longest_run_s_, seconds);
}

void Compute::fail(const Account& account, StageId id, const std::string& error) {
  log::warning("a batch failed: {}", error);
  account.send_(schedule::kCoordinator, wire::encode(wire::StageFailedT{.stage = id, .error = error}));
}

wire::StatusT Compute::take_status(Account& account) {
  const harvest::StageActivity activity = idle_.activity();
  const std::lock_guard lock(mutex_);
  wire::StatusT status = account.status_;
  account.status_.entered_tokens = 0;
  const double now_s = monotonic_seconds();
  status.uptime_s = now_s - started_s_;
  status.interval_s = now_s - std::exchange(account.status_s_, now_s).value_or(started_s_);
  for (const auto& [to, tokens] : std::exchange(account.sent_, {})) status.sent.emplace_back(to, tokens);
  // A tenth of a window at the profiled speed keeps the first few batches from deciding it.
  status.speed =
      (account.recent_expected_s_ + kSpeedWindowS / 10) / (account.recent_actual_s_ + kSpeedWindowS / 10);
  status.harvested_s = activity.harvested_s;
  for (const auto& task : activity.tasks) {
    status.side_tasks.push_back(std::make_unique<wire::SideTaskT>(
        wire::SideTaskT{.name = task.name, .state = task.state, .steps = task.steps}));
  }
  return status;
}

int Compute::peak_blocks(const Account& account) {
  const std::lock_guard lock(mutex_);
  return account.peak_blocks_;
}

bool Compute::is_stuck() {
  const std::lock_guard lock(mutex_);
  return running_since_s_ && monotonic_seconds() - *running_since_s_ > std::max(kStuckS, 20 * longest_run_s_);
}

}  // namespace millrace::worker
