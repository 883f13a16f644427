#pragma once

#include <functional>
#include <span>

#include "base/group_share.h"
#include "llama/anatomy.h"
#include "model/tensors.h"

namespace millrace::model {

// One group member's part of a tensor.
class SharedTensor {
 public:
  using Read = std::function<void(std::uint64_t offset, std::span<char> out)>;

  SharedTensor(const Tensor& whole, const llama::Weight& weight, const GroupShare& share);

  // With the part's dimensions and size, and the whole's place in its file.
  [[nodiscard]] const Tensor& tensor() const { return tensor_; }
  // Fills `out` with the part's bytes from `offset` on.
  void read(std::uint64_t offset, std::span<char> out, const Read& read_whole) const;

 private:
  Tensor tensor_;
  bool zeros_;
  // The whole is runs of `stride_` bytes, and the part is the same pieces of each.
  std::uint64_t stride_;
  std::vector<Interval> pieces_;
  std::uint64_t kept_;  // Of each run.
};

}  // namespace millrace::model
