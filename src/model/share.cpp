#include "model/share.h"

#include <algorithm>

namespace millrace::model {

SharedTensor::SharedTensor(const Tensor& whole, const llama::Weight& weight, const GroupShare& share)
    : tensor_(whole),
      zeros_(weight.leader_only && share.member > 0),
      stride_(whole.bytes),
      pieces_{{0, static_cast<std::int64_t>(whole.bytes)}},
      kept_(whole.bytes) {
  if (!weight.split) return;
  const int axis = weight.split->axis;
  const auto bytes = [&](std::int64_t length) {
    for (int inner = 0; inner < axis; ++inner) length *= whole.dims[inner];
    return static_cast<std::int64_t>(bytes_of(whole.type, length));
  };
  const Shard shard = shard_of(*weight.split, share, weight_type_info(whole.type)->block_values);
  stride_ = bytes(whole.dims[axis]);
  kept_ = bytes(shard.size());
  pieces_.clear();
  for (const Interval& piece : shard.pieces) pieces_.push_back({bytes(piece.begin), bytes(piece.end)});
  tensor_.dims[axis] = shard.size();
  tensor_.bytes = bytes_of(whole.type, tensor_.values());
}

void SharedTensor::read(std::uint64_t offset, std::span<char> out, const Read& read_whole) const {
  if (zeros_) {
    std::ranges::fill(out, 0);
    return;
  }
  // Short runs are read many at a time.
  constexpr std::uint64_t kBufferBytes = 256 * 1024;
  const std::uint64_t end_run = (offset + out.size() + kept_ - 1) / kept_;
  std::vector<char> buffer;
  std::uint64_t buffered = 0;  // The offset in the whole tensor at which the buffer starts.
  while (!out.empty()) {
    const std::uint64_t run = offset / kept_;
    auto inside = static_cast<std::int64_t>(offset % kept_);
    auto piece = pieces_.begin();
    for (; inside >= piece->size(); ++piece) inside -= piece->size();
    const auto wanted = out.first(std::min<std::size_t>(out.size(), piece->size() - inside));
    const std::uint64_t from = run * stride_ + piece->begin + inside;
    if (stride_ > kBufferBytes) {
      read_whole(from, wanted);
    } else {
      if (from >= buffered + buffer.size()) {
        buffer.resize(std::min(end_run - run, kBufferBytes / stride_) * stride_);
        read_whole(buffered = run * stride_, buffer);
      }
      std::copy_n(&buffer[from - buffered], wanted.size(), wanted.begin());
    }
    offset += wanted.size();
    out = out.subspan(wanted.size());
  }
}

}  // namespace millrace::model
