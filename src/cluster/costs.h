#pragma once

#include <cmath>

#include "cluster/cluster.h"

namespace millrace::cluster {

// The mean layer's time for a batch, on a measured or catalogue profile. Both curves include reading the
// weights, which a mixed batch does once.
inline double layer_seconds(const Profile& profile, double decodes, double prompt_tokens) {
  const double tokens = decodes + prompt_tokens;
  return tokens <= 0
             ? 0
             : std::lerp(profile.decode.at(tokens), profile.prompt.at(tokens), prompt_tokens / tokens);
}

// What context adds to that. A context is the cached tokens attended to, summed over the batch's tokens.
inline double context_seconds(const Profile& profile, double decode_context, double prompt_context) {
  return profile.context_s_per_token * decode_context + profile.prompt_context_s * prompt_context;
}

// A thread multiplies an expert by about this many tokens in the time that unpacking it and sending it to the
// GPU takes. With more tokens for each thread, experts in a GPU's host are sent.
inline constexpr int kSentTokensPerThread = 6;

// What each byte of experts in a GPU's host adds to a batch. The host multiplies a small batch itself, at the
// speed of its memory. For a larger one, ggml sends the chosen experts to the GPU.
inline double host_expert_seconds(const Host& host, const Arithmetic& model, double tokens) {
  constexpr double kSentTokens = 32;
  constexpr double kBusBytesPerS = 20e9;
  return model.read_share(tokens) /
         (tokens < kSentTokens ? host.bytes_per_s : std::min(host.bytes_per_s, kBusBytesPerS));
}

// Of the range's last `count` layers.
inline std::uint64_t last_experts(const Footprint& model, LayerRange range, int count) {
  return count == 0 ? 0 : model.totals({std::max(range.begin, range.end - count), range.end}).expert_bytes;
}

}  // namespace millrace::cluster
