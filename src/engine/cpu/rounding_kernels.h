#pragma once

#include "engine/cpu/byte_products.h"

// Rounds a matmul's inputs to bytes, and works out what the weights' offsets and minimums will need.
namespace millrace::engine::cpu {

template <int... kLane>
static inline Floats neighbours(Floats values, std::integer_sequence<int, kLane...> /*lanes*/) {
  return __builtin_shufflevector(values, values, (kLane ^ 1)...);
}

template <int kValues, bool kBoundsPairs>
static inline float scale_for(const float* in) {
  Floats largest{};
  for (int i = 0; i < kValues; i += kLanes) {
    const Floats values = load(in + i);
    const Floats pairs = values + neighbours(values, std::make_integer_sequence<int, kLanes>());
    largest =
        greater(largest, kBoundsPairs ? greater(magnitude(values), magnitude(pairs)) : magnitude(values));
  }
  return greatest_of(largest) * (1.0F / 127);
}

// Two sums over some input bytes: of those that fall into the low half of a lane, and of those in the high
// half.
namespace {
struct HalfSums {
  int low;
  int high;

  [[nodiscard]] std::int32_t start(int offset, bool in_pairs) const {
    if (!in_pairs) return -offset * (low + high);
    return static_cast<std::int32_t>((static_cast<std::uint32_t>(-offset * low) & 0xffff) |
                                     static_cast<std::uint32_t>(-offset * high) << 16);
  }
};

}  // namespace

static inline HalfSums sums_of_sixteen(const std::int8_t* values) {
  using Eight = std::int16_t __attribute__((vector_size(16)));
  Eight sums = load<Eight>(values);
  sums = (sums >> 8) + (sums << 8 >> 8);
  sums += __builtin_shufflevector(sums, sums, 4, 5, 6, 7, 0, 1, 2, 3);
  sums += __builtin_shufflevector(sums, sums, 2, 3, 0, 1, 6, 7, 4, 5);
  return {sums[0], sums[1]};
}

template <Rounding kRounding>
static void round_as(const float* in, int groups, RoundedBlock& out) {
  using enum Rounding;
  const float block_scale = kRounding == kBlocks ? scale_for<kBlock, false>(in) : 0;
  constexpr bool kBoundsPairs = kSumsInPairs && kRounding != kNarrow;
  for (int g = 0; g < groups; ++g)
    out.scales[g] = kRounding == kBlocks ? block_scale : scale_for<kGroup, kBoundsPairs>(in + g * kGroup);
  for (int g = 0; g < groups; ++g) {
    const float inverse = 1 / ((kRounding == kBlocks ? block_scale : out.scales[g]) + 1e-35F);
    for (int i = g * kGroup; i < (g + 1) * kGroup; i += kLanes)
      put_bytes(out.values + i, round_to_ints(load(in + i) * inverse));
  }
  for (int g = 0; g < groups; ++g) {
    HalfSums whole{};
    for (int half = 2 * g; half < 2 * g + 2; ++half) {
      const HalfSums sums = sums_of_sixteen(out.values + half * kGroup / 2);
      whole = {whole.low + sums.low, whole.high + sums.high};
      if (kRounding == kWideHalves) out.starts[half] = sums.start(kWideOffset, false);
      if (kRounding != kBlocks) continue;
      out.starts[half] = sums.start(32, kSumsInPairs);
      out.half_sums[half] = static_cast<std::int16_t>(sums.low + sums.high);
    }
    if (kRounding == kBlocks) out.group_sums[g] = static_cast<std::int16_t>(whole.low + whole.high);
    if (kRounding == kNarrow) out.starts[g] = whole.start(16, kSumsInPairs);
    if (kRounding == kWide) out.starts[g] = whole.start(kWideOffset, false);
  }
}

static void round_block(Rounding rounding, const float* in, int count, RoundedBlock& out) {
  using enum Rounding;
  if (rounding == kBlocks) return round_as<kBlocks>(in, kBlock / kGroup, out);
  if (rounding == kNarrow) return round_as<kNarrow>(in, count / kGroup, out);
  if (rounding == kWide) return round_as<kWide>(in, count / kGroup, out);
  round_as<kWideHalves>(in, count / kGroup, out);
}

}  // namespace millrace::engine::cpu
