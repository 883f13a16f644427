#include "schedule/segment_chain.h"

#include <openssl/sha.h>

#include <algorithm>
#include <cstring>

namespace millrace::schedule {
namespace {

using Hash = std::array<std::uint64_t, 4>;

Hash hash_of(const Hash& before, std::span<const std::byte> more) {
  std::vector<unsigned char> bytes(sizeof before + more.size());
  std::memcpy(bytes.data(), before.data(), sizeof before);
  std::ranges::transform(more, bytes.begin() + sizeof before, std::to_integer<unsigned char>);
  Hash hash{};
  SHA256(bytes.data(), bytes.size(), reinterpret_cast<unsigned char*>(hash.data()));
  return hash;
}

}  // namespace

SegmentChain::SegmentChain(std::string_view root, int segment_tokens)
    : segment_tokens_(segment_tokens), hashes_{hash_of({}, std::as_bytes(std::span(root)))} {}

const Hash& SegmentChain::hash_after(int whole_segments, std::span<const Token> tokens) {
  while (std::ssize(hashes_) <= whole_segments) {
    const auto next = tokens.subspan((hashes_.size() - 1) * segment_tokens_, segment_tokens_);
    hashes_.push_back(hash_of(hashes_.back(), std::as_bytes(next)));
  }
  return hashes_[whole_segments];
}

Segment SegmentChain::segment(int index, std::span<const Token> tokens) {
  const Hash& hash = hash_after(index + 1, tokens);
  return {{hash[0], hash[1]}, index * segment_tokens_, (index + 1) * segment_tokens_};
}

std::uint64_t SegmentChain::checkpoint_family(int whole_segments, std::span<const Token> tokens) {
  return hash_after(whole_segments, tokens)[0];
}

Segment SegmentChain::checkpoint(int end, std::span<const Token> tokens) {
  const int count = end % segment_tokens_;
  const Hash& before = hash_after(end / segment_tokens_, tokens);
  const Hash own = hash_of(before, std::as_bytes(tokens.subspan(end - count, count)));
  return {{before[0], own[0] - own[0] % kMostSegmentTokens + count}, end - count, end, true};
}

}  // namespace millrace::schedule
