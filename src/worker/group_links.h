#pragma once

#include <atomic>
#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "llama/group.h"
#include "wire/frame.h"
#include "wire/pipe.h"

namespace millrace::worker {

// A worker's pipes to the other members of its group. Any fault breaks the group for good, at every member.
class GroupLinks final : public llama::Group {
 public:
  // From any thread. A pipe can arrive before the worker is told its share.
  void attach(int member, std::unique_ptr<wire::Pipe> pipe);
  void fail(const std::string& cause);
  [[nodiscard]] bool is_broken() const { return broken_; }
  // Before any of the calls below.
  void set_share(GroupShare share) { share_ = std::move(share); }

  // The rest is for the one thread that computes.
  [[nodiscard]] const GroupShare& share() const override { return share_; }
  void sum(std::span<const float> own, std::span<float> total) noexcept override;
  void gather(std::span<const float> own, std::span<std::vector<float>> others) noexcept override;
  void check() const override;

  // From the leader to the others. Both throw Error if the group has broken.
  void announce(wire::StepT step);
  wire::StepT await_step();
  // The time that sums and gathers have taken since the last call.
  double take_waited_s() { return std::exchange(waited_s_, 0); }

 private:
  // Fills `transfers_` with one that is empty for each member.
  void begin();
  void finish() noexcept;

  GroupShare share_;
  std::vector<wire::Pipe::Transfer> transfers_;
  std::vector<std::vector<float>> terms_;
  wire::FrameReader reader_;
  double waited_s_ = 0;

  std::atomic<bool> broken_ = false;
  mutable std::mutex mutex_;  // Guards the rest.
  std::condition_variable changed_;
  std::map<int, std::unique_ptr<wire::Pipe>> pipes_;
  std::string cause_;
};

}  // namespace millrace::worker
