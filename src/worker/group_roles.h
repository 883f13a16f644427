#pragma once

#include <thread>

#include "worker/stage_runner.h"

// To the rest of the cluster a group is one stage, which its leader runs. The others repeat what its engine
// is told.
namespace millrace::worker {

std::unique_ptr<engine::Engine> lead_group(std::unique_ptr<engine::Engine> engine,
                                           std::shared_ptr<GroupLinks> links);

// Follows on a thread of its own until the group breaks. Destroying it waits for the batch in hand.
class Follower {
 public:
  struct Handlers {
    std::function<void(const Run& run, double seconds)> on_run;
    std::function<void(const std::string& cause)> on_broken;
  };

  // The handlers are called on its thread.
  Follower(Loaded loaded, Handlers handlers);
  Follower(const Follower&) = delete;
  Follower& operator=(const Follower&) = delete;
  ~Follower();

 private:
  void take(const wire::StepT& step);

  Loaded loaded_;
  Handlers handlers_;
  std::thread thread_;
};

}  // namespace millrace::worker
