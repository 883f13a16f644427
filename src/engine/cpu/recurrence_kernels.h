#pragma once

#include "engine/cpu/kernels.h"
#include "engine/cpu/simd.h"

// The recurrent layers of hybrid models.
namespace millrace::engine::cpu {
namespace {

// The state is kept in bands of a few values' dimensions: [band][key dimension][value dimension]. A band's
// values are in lanes, so no sum crosses lanes, and a band stays in the nearest cache for several tokens.
constexpr int kBandVectors = 2;
constexpr int kBand = kBandVectors * kLanes;
constexpr int kDeltaTokens = 8;

struct DeltaToken {
  float decays[kMostDeltaSize];
  float decayed_key[kMostDeltaSize];
};

// One pass over the band updates it for this token, and reads it with this token's query and the next's key.
template <bool kHasNext>
void update_band(const DeltaHead& head, int token, const DeltaToken* prepared, int band, const float* from,
                 float* to, Floats (&recalled)[kBandVectors]) {
  const float* key = head.keys[token];
  const float* query = head.queries[token];
  Floats change[kBandVectors];
  Floats out[kBandVectors] = {};
  Floats next[kBandVectors] = {};
  for (int v = 0; v < kBandVectors; ++v)
    change[v] = (load(head.values[token] + band + v * kLanes) - recalled[v]) * *head.rates[token];
  for (int i = 0, size = head.size; i < size; ++i, from += kBand, to += kBand) {
    const Floats factors[] = {splat(key[i]), splat(prepared[0].decays[i]), splat(query[i]),
                              splat(prepared[kHasNext ? 1 : 0].decayed_key[i])};
    for (int v = 0; v < kBandVectors; ++v) {
      const Floats state = fused(change[v], factors[0], load(from + v * kLanes) * factors[1]);
      put(to + v * kLanes, state);
      out[v] = fused(state, factors[2], out[v]);
      if (kHasNext) next[v] = fused(state, factors[3], next[v]);
    }
  }
  for (int v = 0; v < kBandVectors; ++v) {
    put(head.out[token] + band + v * kLanes, out[v] / __builtin_sqrtf(static_cast<float>(head.size)));
    recalled[v] = next[v];
  }
}

void delta_rule(const DeltaHead& head) {
  const int size = head.size;
  DeltaToken prepared[kDeltaTokens];
  for (int first = 0; first < head.tokens; first += kDeltaTokens) {
    const int count = lesser(kDeltaTokens, head.tokens - first);
    for (int t = 0; t < count; ++t) {
      const float* logs = head.log_decays[first + t];
      const Floats same = exponential(splat(*logs));
      for (int i = 0; i < size; i += kLanes) {
        const Floats decays = head.decay_by_key ? exponential(load(logs + i)) : same;
        put(prepared[t].decays + i, decays);
        put(prepared[t].decayed_key + i, decays * load(head.keys[first + t] + i));
      }
    }
    for (int band = 0; band < size; band += kBand) {
      float* to = head.to + band * size;
      const float* from = first == 0 ? head.from + band * size : to;
      Floats recalled[kBandVectors] = {};
      for (int i = 0; i < size; ++i) {
        __builtin_prefetch(from + (size + i) * kBand);
        for (int v = 0; v < kBandVectors; ++v)
          recalled[v] =
              fused(load(from + i * kBand + v * kLanes), splat(prepared[0].decayed_key[i]), recalled[v]);
      }
      for (int t = 0; t < count; ++t, from = to)
        (t + 1 < count ? update_band<true> : update_band<false>)(head, first + t, prepared + t, band, from,
                                                                 to, recalled);
    }
  }
}

void convolve(const Convolution& work) {
  const int kept = work.taps - 1;
  const int channels = work.channels;
  float weights[kMostTaps][kConvolutionChannels];
  float history[kMostTaps][kConvolutionChannels];
  for (int tap = 0; tap < work.taps; ++tap) {
    for (int c = 0; c < channels; ++c) weights[tap][c] = work.weights[c * work.taps + tap];
    for (int c = 0; tap < kept && c < channels; ++c) history[tap][c] = work.history[c * kept + tap];
  }
  for (int token = 0; token < work.tokens; ++token) {
    const float* rows[kMostTaps];
    for (int tap = 0; tap < work.taps; ++tap)
      rows[tap] = token + tap < kept ? history[token + tap] : work.in[token + tap - kept];
    for (int c = 0; c < channels; c += kLanes) {
      const int left = channels - c;
      __builtin_prefetch(work.in[token + 2] + c);
      Floats sum = work.bias != nullptr ? load_some(work.bias + c, left) : Floats{};
      for (int tap = 0; tap < work.taps; ++tap)
        sum = fused(load_some(rows[tap] + c, left), load_some(weights[tap] + c, left), sum);
      put_some(work.out[token] + c, work.silu ? sum / (1.0F + exponential(-sum)) : sum, left);
    }
  }
}

}  // namespace
}  // namespace millrace::engine::cpu
