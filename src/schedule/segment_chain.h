#pragma once

#include <array>
#include <span>
#include <string_view>
#include <vector>

#include "base/segment.h"

namespace millrace::schedule {

// Names the segments of one sequence of tokens. A name is part of a SHA-256 chain over a root and all the
// tokens up to the segment's end, so equal names mean equal KV. The rest of each hash stays here, so a name
// does not help to guess the tokens that follow it.
//
// Each call takes the same tokens as the last, or more of them.
class SegmentChain {
 public:
  static constexpr int kMostSegmentTokens = 256;

  SegmentChain(std::string_view root, int segment_tokens);

  Segment segment(int index, std::span<const Token> tokens);
  // The checkpoint after `end` tokens. It begins where the last whole segment before it ends.
  Segment checkpoint(int end, std::span<const Token> tokens);

  // All checkpoints that follow the same whole segments have the same SegmentName::high, and the name tells
  // how many tokens the checkpoint has. So they can be found without trying every length.
  std::uint64_t checkpoint_family(int whole_segments, std::span<const Token> tokens);
  static int checkpoint_tokens(SegmentName name) { return static_cast<int>(name.low % kMostSegmentTokens); }

 private:
  using Hash = std::array<std::uint64_t, 4>;

  const Hash& hash_after(int whole_segments, std::span<const Token> tokens);

  int segment_tokens_;
  std::vector<Hash> hashes_;  // The root's hash, and then one for each whole segment.
};

}  // namespace millrace::schedule
