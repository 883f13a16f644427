#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

#include "worker/idle.h"
#include "worker/stage.h"

namespace millrace::worker {

// The thread that runs a worker's stages, so that the network loop never waits for a batch. Every method may
// be called from any thread, and takes effect in the order called.
class Compute {
 public:
  // Called on the compute thread. `to` is a stage or schedule::kCoordinator.
  using Send = std::function<void(StageId to, wire::Frame frame)>;

  Compute(const Options& options, Send send);
  Compute(const Compute&) = delete;
  Compute& operator=(const Compute&) = delete;
  ~Compute();

  void add(StageId id, Loaded loaded);
  // `then` gets the stage's engine, if there was such a stage, on the compute thread.
  void remove(StageId id, std::function<void(Loaded)> then);
  void receive(wire::BatchT batch);
  void release(wire::ReleaseT release);
  void set_activation_bits(std::map<StageId, int> bits);
  void set_routed(bool routed);

  // For work done on another thread.
  void record(const Run& run, double seconds);

  // Starts a new interval.
  wire::StatusT take_status();
  // The most KV blocks that were ever in use since a stage was last added.
  int peak_blocks();
  // Whether the running batch has taken so much longer than any should that the device must have hung.
  bool is_stuck();

 private:
  void post(std::function<void()> task);
  void work();
  bool run_stage(StageId id, Stage& stage);
  void fail(StageId id, const std::string& error);

  Send send_;
  // The compute thread's own.
  IdleTime idle_;
  std::map<StageId, Stage> stages_;
  std::map<StageId, int> activation_bits_;

  std::mutex mutex_;  // Guards the rest.
  std::condition_variable wake_;
  std::vector<std::function<void()>> tasks_;
  bool stopping_ = false;
  wire::StatusT status_;
  std::map<StageId, std::uint64_t> sent_;
  double started_s_;
  double status_s_;
  double recent_expected_s_ = 0;
  double recent_actual_s_ = 0;
  double longest_run_s_ = 0;
  std::optional<double> running_since_s_;
  int peak_blocks_ = 0;
  std::thread thread_;
};

}  // namespace millrace::worker
