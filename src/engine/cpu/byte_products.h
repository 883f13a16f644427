#pragma once

#include "engine/cpu/kernels.h"
#include "engine/cpu/simd.h"

// The exact sum of one group's products of weights and inputs, in each lane: first_sum(), then add_products()
// for four columns at a time, then whole_sum(). Q4_0's sum is 16 times too large, since at that scale its
// offset is Q8_0's and one correction serves both.
namespace millrace::engine::cpu {

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)

constexpr bool kPairsMustFit = false;

static inline Words nibbles(Words both, bool upper) { return (upper ? both : both << 4) & 0xf0f0f0f0; }

template <Format>
static inline Ints first_sum(const QuantizedGroup& input) {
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

template <Format>
static inline Ints whole_sum(Ints sum, const QuantizedGroup& /*input*/) {
  return sum;
}

#else

// Two neighbouring products are added in 16 bits. For Q8_0's weights, of up to 255, inputs are therefore
// scaled so that two neighbours add up to at most 128. That costs normally distributed inputs a third of a
// bit.
constexpr bool kPairsMustFit = true;

using Pairs = std::int16_t __attribute__((vector_size(kLanes * 4)));

#if defined(__AVX512F__)
static inline Pairs pair_products(Words positive, Ints inputs) {
  return Pairs(_mm512_maddubs_epi16(__m512i(positive), __m512i(inputs)));
}
static inline Ints widen(Pairs pairs, std::int16_t factor) {
  return Ints(_mm512_madd_epi16(__m512i(pairs), _mm512_set1_epi16(factor)));
}
#else
static inline Pairs pair_products(Words positive, Ints inputs) {
  return Pairs(_mm256_maddubs_epi16(__m256i(positive), __m256i(inputs)));
}
static inline Ints widen(Pairs pairs, std::int16_t factor) {
  return Ints(_mm256_madd_epi16(__m256i(pairs), _mm256_set1_epi16(factor)));
}
#endif

static inline Words nibbles(Words both, bool upper) { return (upper ? both >> 4 : both) & 0x0f0f0f0f; }

template <Format kFormat>
static inline Ints first_sum(const QuantizedGroup& input) {
  return kFormat == Format::kQ8 ? input.correction + Ints{} : Ints{};
}

// Half a Q4_0 group's sum fits in 16 bits (16 * 15 * 127), so it is widened once.
template <Format kFormat>
static inline Ints add_products(Ints sum, Words weights, Ints inputs) {
  if constexpr (kFormat == Format::kQ4) {
    sum = Ints(Pairs(sum) + pair_products(weights, inputs));
  } else {
    sum += widen(pair_products(weights, inputs), 1);
  }
  asm("" : "+v"(sum));  // Or the compiler regroups a tile's additions and runs out of registers.
  return sum;
}

template <Format kFormat>
static inline Ints whole_sum(Ints sum, const QuantizedGroup& input) {
  return kFormat == Format::kQ4 ? widen(Pairs(sum), 16) + input.correction : sum;
}

#endif

}  // namespace millrace::engine::cpu
