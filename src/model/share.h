#pragma once

#include <functional>
#include <span>

#include "base/group_share.h"
#include "llama/graph_traits.h"
#include "model/tensors.h"

namespace millrace::model {

// One group member's part of a tensor.
class SharedTensor {
 public:
  using Read = std::function<void(std::uint64_t offset, std::span<char> out)>;

  SharedTensor(const Tensor& whole, const llama::Weight& weight, const GroupShare& share);

  // The tensor with the part's dimensions and size, but with the whole tensor's place in its file.
  [[nodiscard]] const Tensor& tensor() const { return tensor_; }
  // Fills `out` with the part's bytes from `offset` on.
  void read(std::uint64_t offset, std::span<char> out, const Read& read_whole) const;

 private:
  Tensor tensor_;
  bool zeros_;
  // The whole tensor is runs of `stride_` bytes, and the part consists of the same `pieces_` of each run.
  std::uint64_t stride_;
  std::vector<Interval> pieces_;
  std::uint64_t kept_;  // The bytes that the part keeps of each run.
};

}  // namespace millrace::model
