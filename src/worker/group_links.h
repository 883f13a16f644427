#pragma once

#include <atomic>
#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "wire/pipe.h"
#include "worker/group.h"

namespace millrace::worker {

// The real Group, with a pipe to each of the other members.
class GroupLinks final : public Group {
 public:
  // Runs a follower's step in its turn among the worker's other work.
  using TakeTurn = std::function<void(const std::function<void()>&)>;

  explicit GroupLinks(TakeTurn take_turn) : take_turn_(std::move(take_turn)) {}

  // Any thread may call this. A pipe can arrive before the worker is told its share.
  void attach(int member, std::unique_ptr<wire::Pipe> pipe);
  // Call this before anything that computes.
  void set_share(GroupShare share) { share_ = std::move(share); }

  void fail(const std::string& cause) override;
  [[nodiscard]] bool is_broken() const override { return broken_; }
  [[nodiscard]] const GroupShare& share() const override { return share_; }
  void all_reduce(std::span<const float> own, std::span<float> total) noexcept override;
  void gather(std::span<const float> own, std::span<std::vector<float>> others) noexcept override;
  void check() const override;
  void announce(wire::StepT step) override;
  void follow(FollowerHandlers handlers) override;
  void stop_following() override;
  double take_waited_s() override { return std::exchange(waited_s_, 0); }

 private:
  // Resets `transfers_` to an empty transfer for each member. The first call waits for the other members'
  // pipes.
  void begin();
  void finish() noexcept;
  wire::StepT await_step();

  TakeTurn take_turn_;
  std::thread follower_;
  GroupShare share_;
  std::vector<wire::Pipe::Transfer> transfers_;
  std::vector<std::vector<float>> partials_;
  wire::FrameReader reader_;
  double waited_s_ = 0;

  std::atomic<bool> broken_ = false;
  mutable std::mutex mutex_;  // Guards the members below.
  std::condition_variable changed_;
  std::map<int, std::unique_ptr<wire::Pipe>> pipes_;
  std::string cause_;
};

}  // namespace millrace::worker
