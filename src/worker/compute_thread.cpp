#include "worker/compute_thread.h"

#include "base/system.h"
#include "wire/executor.h"

namespace millrace::worker {
namespace {

// A device has hung once a batch has taken longer than kHungS, and kHungFactor times longer than any before.
constexpr double kHungS = 300;
constexpr double kHungFactor = 20;
// Two workers that each lead a group and follow in the other's would deadlock. So after this long a thread
// computes without holding `device_`.
constexpr auto kLongestWaitForTurn = std::chrono::seconds(2);

}  // namespace

ComputeThread::ComputeThread(const Options& options, std::function<void(StageId, wire::Frame)> send)
    : idle_(options),
      queue_(monotonic_seconds, {std::move(send), std::bind_front(&IdleTime::expect_return, &idle_)}),
      thread_([this] { work(); }) {}

void ComputeThread::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void ComputeThread::post(Change change) {
  {
    const std::lock_guard lock(mutex_);
    changes_.push_back(std::move(change));
  }
  wake_.notify_one();
}

void ComputeThread::take_turn(const std::function<void()>& work) {
  const std::unique_lock turn(device_, std::chrono::system_clock::now() + kLongestWaitForTurn);
  ++running_turns_;
  const auto end_turn = [](ComputeThread* self) {
    --self->running_turns_;
    ++self->ended_turns_;
  };
  const std::unique_ptr<ComputeThread, decltype(end_turn)> ends_on_return(this, end_turn);
  work();
}

bool ComputeThread::has_hung() {
  const std::uint64_t turn = ended_turns_;
  if (std::exchange(watched_turn_, turn) != turn || running_turns_ == 0) {
    longest_turn_s_ = std::max(longest_turn_s_, std::exchange(watched_s_, 0));
    return false;
  }
  watched_s_ += wire::kTickS;
  return watched_s_ > std::max(kHungS, kHungFactor * longest_turn_s_);
}

void ComputeThread::wait_for_work(std::unique_lock<std::mutex>& lock) {
  const auto is_woken = [this] { return stopping_ || !changes_.empty(); };
  if (is_woken()) return;
  idle_.begin(queue_.has_requests());
  if (const std::optional<double> wake_s = queue_.wake_s()) {
    wake_.wait_for(lock, std::chrono::duration<double>(*wake_s - monotonic_seconds()), is_woken);
  } else {
    wake_.wait(lock, is_woken);
  }
  idle_.end();
}

void ComputeThread::work() {
  for (bool has_run = false;;) {
    std::unique_lock lock(mutex_);
    if (!has_run) wait_for_work(lock);
    if (stopping_) return;
    const std::vector<Change> changes = std::exchange(changes_, {});
    lock.unlock();
    take_turn([&] {
      for (const Change& change : changes) change(queue_);
      has_run = queue_.run_turns();
    });
  }
}

}  // namespace millrace::worker
