#pragma once

#include "engine/cpu/kernels.h"
#include "engine/cpu/simd.h"

// The exact sum of one group's products of weights and inputs, in each lane: first_sum(), then add_products()
// for each of the group's kSteps, then whole_sum(). Q4_0's sum is 16 times too large, since at that scale its
// offset is Q8_0's and one correction serves both.
namespace millrace::engine::cpu {

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
constexpr bool kHasByteDots = true;
#else
constexpr bool kHasByteDots = false;
#endif

// Without VNNI, bytes multiply into 16 bits, where Q8_0's products do not fit. Its weights are then widened,
// and meet inputs that were stored wide.
template <Format kFormat>
constexpr bool kWidens = kFormat == Format::kQ8 && !kHasByteDots;

// Each step takes 32 bits of every row.
template <Format kFormat>
constexpr int kSteps = kWidens<kFormat> ? kGroup / 2 : kGroup / 4;

template <Format kFormat>
struct InputGroup {
  std::int32_t values[kSteps<kFormat>];  // Wide ones go in the order 0, 2, 1, 3, as the weights' bytes part.
  float scale;
  std::int32_t correction;  // -128 times the values' sum, which undoes the weights' offset.
};

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)

template <Format kFormat>
static inline Words load_weights(const std::byte* bytes, int step) {
  if constexpr (kFormat == Format::kQ8) return load<Words>(bytes + step * kPanelRows * 4);
  const auto both = load<Words>(bytes + step % 4 * kPanelRows * 4);
  return (step >= 4 ? both : both << 4) & 0xf0f0f0f0;
}

template <Format kFormat>
static inline Ints first_sum(const InputGroup<kFormat>& input) {
  return input.correction + Ints{};
}

template <Format>
static inline Ints add_products(Ints sum, Words weights, Ints inputs) {
#if defined(__AVX512VNNI__)
  return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(weights), __m512i(inputs)));
#else
  return Ints(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(weights), __m256i(inputs)));
#endif
}

template <Format kFormat>
static inline Ints whole_sum(Ints sum, const InputGroup<kFormat>& /*input*/) {
  return sum;
}

#else

using Pairs = std::uint16_t __attribute__((vector_size(kLanes * 4)));

#if defined(__AVX512F__)
static inline Pairs byte_products(Words positive, Ints inputs) {
  return Pairs(_mm512_maddubs_epi16(__m512i(positive), __m512i(inputs)));
}
static inline Ints short_products(Ints a, Ints b) { return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b))); }
#else
static inline Pairs byte_products(Words positive, Ints inputs) {
  return Pairs(_mm256_maddubs_epi16(__m256i(positive), __m256i(inputs)));
}
static inline Ints short_products(Ints a, Ints b) { return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b))); }
#endif

template <Format kFormat>
static inline Words load_weights(const std::byte* bytes, int step) {
  if constexpr (kFormat == Format::kQ8) {
    const auto both = load<Pairs>(bytes + step / 2 * kPanelRows * 4);
    return Words(step % 2 == 0 ? both & 0xff : both >> 8);
  }
  const auto both = load<Words>(bytes + step % 4 * kPanelRows * 4);
  return (step >= 4 ? both >> 4 : both) & 0x0f0f0f0f;
}

template <Format kFormat>
static inline Ints first_sum(const InputGroup<kFormat>& input) {
  return kFormat == Format::kQ8 ? input.correction + Ints{} : Ints{};
}

// Half a Q4_0 group's sum fits in 16 bits (16 * 15 * 127), so it is widened once.
template <Format kFormat>
static inline Ints add_products(Ints sum, Words weights, Ints inputs) {
  if constexpr (kFormat == Format::kQ4) {
    sum = Ints(Pairs(sum) + byte_products(weights, inputs));
  } else {
    sum += short_products(Ints(weights), inputs);
  }
  asm("" : "+v"(sum));  // Or the compiler regroups a tile's additions and runs out of registers.
  return sum;
}

template <Format kFormat>
static inline Ints whole_sum(Ints sum, const InputGroup<kFormat>& input) {
  return kFormat == Format::kQ4 ? short_products(sum, Ints(Pairs{} + 16)) + input.correction : sum;
}

#endif

}  // namespace millrace::engine::cpu
