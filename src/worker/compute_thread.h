#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "worker/idle.h"
#include "worker/run_queue.h"

namespace millrace::worker {

// The thread that drives a worker's RunQueue, so that the network loop never waits for a batch.
class ComputeThread {
 public:
  using Change = std::function<void(RunQueue&)>;

  // `send` is called on the compute thread.
  ComputeThread(const Options& options, std::function<void(StageId to, wire::Frame frame)> send);
  ComputeThread(const ComputeThread&) = delete;
  ComputeThread& operator=(const ComputeThread&) = delete;
  ~ComputeThread() { stop(); }

  // Waits for the running batch, and runs no other.
  void stop();
  // Applies the change to the queue between two batches, in the order of the calls. Any thread may call this.
  void post(Change change);
  // Runs `work` on the caller's thread, while the queue's own work waits. A group's followers run their steps
  // this way.
  void take_turn(const std::function<void()>& work);

  // The watchdog, to be called on every tick. Returns true if the running batch has taken so long that the
  // device must have hung.
  bool has_hung();
  [[nodiscard]] Meter& meter() { return queue_.meter(); }
  [[nodiscard]] harvest::StageActivity activity() const { return idle_.activity(); }

 private:
  void work();
  void wait_for_work(std::unique_lock<std::mutex>& lock);

  IdleTime idle_;
  RunQueue queue_;

  std::timed_mutex device_;  // Held by the thread that is using the device.
  std::atomic<int> running_turns_ = 0;
  std::atomic<std::uint64_t> ended_turns_ = 0;
  // Only has_hung() uses these three. Their times are counted in ticks.
  std::uint64_t watched_turn_ = 0;
  double watched_s_ = 0;
  double longest_turn_s_ = 0;

  std::mutex mutex_;  // Guards `changes_` and `stopping_`.
  std::condition_variable wake_;
  std::vector<Change> changes_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace millrace::worker
