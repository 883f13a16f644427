#pragma once

#include <algorithm>
#include <cmath>

#include "cluster/cluster.h"

namespace millrace::cluster {

// A thread multiplies an expert by about this many tokens in the time that unpacking the expert and sending
// it to the GPU takes. With more tokens for each thread, experts in host memory are sent to the GPU.
inline constexpr int kSentTokensPerThread = 6;

inline constexpr double kBusBytesPerS = 20e9;

// What each byte of experts in a GPU's host adds to a batch. The host multiplies a small batch at the speed
// of its memory. A larger one takes about as long as sending the chosen experts to the GPU.
inline double host_expert_seconds(const Host& host, const Arithmetic& model, double tokens) {
  constexpr double kSmallBatchTokens = 32;
  return model.read_share(tokens) /
         (tokens < kSmallBatchTokens ? host.bytes_per_s : std::min(host.bytes_per_s, kBusBytesPerS));
}

// The bytes of the experts in the range's last `count` layers.
inline std::uint64_t last_experts(const Footprint& model, LayerRange range, int count) {
  return count == 0 ? 0 : model.totals({std::max(range.begin, range.end - count), range.end}).expert_bytes;
}

// The working memory that a GPU needs for experts that are sent to it: one matrix of a layer's two or three.
inline std::uint64_t sent_expert_bytes(const Footprint& model, LayerRange range) {
  return last_experts(model, range, 1) / 2;
}

// The share of the host experts' time that remains when all of the range's experts are in the host and the
// GPU caches some of them. A miss crosses the bus. Tokens favour some experts, and those of the token before,
// so the hit rate is taken to be the square root of the share that the cache holds.
inline double time_left_by_cache(const Footprint& model, LayerRange range, const Host& host,
                                 std::uint64_t cache_bytes) {
  if (cache_bytes == 0) return 1;
  const double held =
      static_cast<double>(cache_bytes) / static_cast<double>(model.totals(range).expert_bytes);
  return (1 - std::sqrt(held)) * std::max(1.0, host.bytes_per_s / kBusBytesPerS);
}

}  // namespace millrace::cluster
