#pragma once

#include <compare>
#include <cstdint>
#include <string>
#include <vector>

#include "base/types.h"

// The store of conversations keeps KV in segments. docs/conversations.md describes it.
namespace millrace {

// A keyed hash of all that a segment's KV was computed from.
struct SegmentName {
  std::uint64_t high = 0;
  std::uint64_t low = 0;

  auto operator<=>(const SegmentName&) const = default;
};

// The KV of a sequence's tokens from `begin` up to `end`.
struct Segment {
  SegmentName name;
  int begin = 0;
  int end = 0;
  // A checkpoint may be shorter than other segments, and also holds the windows and recurrent states as they
  // were after its last token.
  bool is_checkpoint = false;
};

// A segment's bytes for each of some consecutive layers. They do not depend on the split, the group or the
// device that computed them.
struct SegmentBytes {
  int first_layer = 0;
  std::vector<std::string> layers;

  [[nodiscard]] LayerRange range() const {
    return {first_layer, first_layer + static_cast<int>(layers.size())};
  }
  [[nodiscard]] std::size_t size() const {
    std::size_t bytes = 0;
    for (const std::string& layer : layers) bytes += layer.size();
    return bytes;
  }
};

}  // namespace millrace
