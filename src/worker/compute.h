#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <set>
#include <thread>

#include "llama/embedder.h"
#include "worker/batch_share.h"
#include "worker/idle.h"
#include "worker/stage_runner.h"

namespace millrace::worker {

// The thread that runs a worker's stages, of all its models in turn, so that the network loop never waits for
// a batch. Every method may be called from any thread, and takes effect in the order called, except
// that batch work gives way.
class Compute {
 public:
  // Called on the compute thread. `to` is a stage or schedule::kCoordinator.
  using Send = std::function<void(StageId to, wire::Frame frame)>;

  // What is kept apart for each model. It must live until the Compute has stopped.
  class Account {
   public:
    explicit Account(Send send) : send_(std::move(send)) {}

   private:
    friend class Compute;
    Send send_;
    // The compute thread's own.
    std::map<StageId, int> activation_bits_;
    bool routed_ = false;
    // Under the Compute's mutex.
    wire::StatusT status_;
    std::map<StageId, std::uint64_t> sent_;
    std::optional<double> status_s_;
    double recent_expected_s_ = 0;
    double recent_actual_s_ = 0;
    int peak_blocks_ = 0;
  };

  explicit Compute(const Options& options);
  Compute(const Compute&) = delete;
  Compute& operator=(const Compute&) = delete;
  ~Compute() { stop(); }

  // Waits for the running batch, and runs no other.
  void stop();

  void add(Account& account, StageId id, Loaded loaded);
  // `then` gets the stage's engine, if there was such a stage, on the compute thread.
  void remove(StageId id, std::function<void(Loaded)> then);
  void receive(wire::BatchT batch);
  void release(wire::ReleaseT release);
  void set_activation_bits(Account& account, std::map<StageId, int> bits);
  void set_routed(Account& account, bool routed);
  // `then` is called on the compute thread.
  void embed(Account& account, std::shared_ptr<llama::Embedder> embedder, wire::EmbedT job,
             std::function<void(wire::EmbeddedT)> then);

  // For work done on another thread.
  void record(Account& account, const Run& run, double seconds);

  // Starts a new interval.
  wire::StatusT take_status(Account& account);
  // The most KV blocks that were ever in use since a stage was last added.
  int peak_blocks(const Account& account);
  // Whether the running batch has taken so much longer than any should that the device must have hung.
  bool is_stuck();

 private:
  struct Held {
    Account* account;
    StageRunner stage;
  };

  void post(std::function<void()> task);
  void work();
  // False if it must rest; the thread then wakes for its turn.
  bool may_run_batch_work(const Account& account);
  bool run_batch_job();
  bool run_stage(StageId id, Held& held);
  static void fail(const Account& account, StageId id, const std::string& error);

  // The compute thread's own.
  IdleTime idle_;
  std::map<StageId, Held> stages_;
  std::set<Account*> accounts_;  // That have ever had a stage.
  BatchShare batch_share_;
  std::optional<double> batch_turn_s_;
  std::deque<std::pair<const Account*, std::function<void()>>> batch_jobs_;  // Of embedders.

  std::mutex mutex_;  // Guards the rest.
  std::condition_variable wake_;
  std::vector<std::function<void()>> tasks_;
  bool stopping_ = false;
  double started_s_;
  double longest_run_s_ = 0;
  std::optional<double> running_since_s_;
  std::thread thread_;
};

}  // namespace millrace::worker
