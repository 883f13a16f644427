#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "base/group_share.h"

namespace millrace::llama {

// The other members of a group, as one of them sees them. All make the same calls in the same order.
class Group {
 public:
  virtual ~Group() = default;

  [[nodiscard]] virtual const GroupShare& share() const = 0;

  // Adds up every member's `own` in the members' order, so that all get the same bits. It runs inside a graph
  // and cannot throw: once the group has broken it only copies.
  virtual void all_reduce(std::span<const float> own, std::span<float> total) noexcept = 0;
  // Sends each other member's `own` to the leader's `others[member]`, which the leader must have sized.
  virtual void gather(std::span<const float> own, std::span<std::vector<float>> others) noexcept = 0;
  // Throws Error if the group has broken.
  virtual void check() const = 0;
};

}  // namespace millrace::llama
