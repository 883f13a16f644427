#pragma once

#include <functional>
#include <string>

#include "llama/group.h"
#include "wire/frame.h"

namespace millrace::worker {

// A worker's links to the other members of a tensor-parallel group. Any fault breaks the group for good, at
// every member.
class Group : public llama::Group {
 public:
  struct FollowerHandlers {
    std::function<void(const wire::StepT&)> on_step;  // An Error thrown here breaks the group.
    std::function<void(const std::string& cause)> on_broken;
  };

  // Any thread may call these two.
  virtual void fail(const std::string& cause) = 0;
  [[nodiscard]] virtual bool is_broken() const = 0;

  // Called on the leader, to tell the other members of a batch. Throws Error if the group has broken.
  virtual void announce(wire::StepT step) = 0;
  // Called on every other member, to handle the leader's steps off the loop until the group breaks.
  virtual void follow(FollowerHandlers handlers) = 0;
  // Waits for the step in hand, and drops the handlers. The group must have broken.
  virtual void stop_following() = 0;

  // The time that all-reduces and gathers have taken since the last call.
  virtual double take_waited_s() = 0;
};

}  // namespace millrace::worker
