#pragma once

#include "engine/cpu/kernels.h"
#include "engine/cpu/simd.h"

// Each instruction set's operations on bytes. A lane holds four columns of one row. A dot product is exact:
// it begins at the input's RoundedBlock::starts, takes add_products() for four columns at a time, and is read
// by whole_sum() or scaled_sum(). Weights are "wide" if they need all eight bits.
namespace millrace::engine::cpu {

using Pairs = std::int16_t __attribute__((vector_size(kLanes * 4)));
using Quads = std::int8_t __attribute__((vector_size(kLanes * 4)));
using Sixteen = std::uint8_t __attribute__((vector_size(16)));

// shuffle() picks within each 16 bytes, and gives 0 for an index with its top bit set. x86's own gather is
// slower than gather()'s loads on AMD's processors, and on Intel's with current microcode.
#if defined(__AVX512F__)
static inline Words shuffle(Words bytes, Words indices) {
  return Words(_mm512_shuffle_epi8(__m512i(bytes), __m512i(indices)));
}
static inline Words repeat(Sixteen bytes) { return Words(_mm512_broadcast_i32x4(__m128i(bytes))); }
static inline Ints pair_sums(Ints a, Ints b) { return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b))); }
static inline Pairs pair_products(Words positive, Ints inputs) {
  return Pairs(_mm512_maddubs_epi16(__m512i(positive), __m512i(inputs)));
}
static inline Words load_unsigned(const void* from) {
  return Words(_mm512_cvtepu8_epi32(load<__m128i>(from)));
}
static inline void put_bytes(std::int8_t* to, Ints values) {
  put(to, _mm512_cvtsepi32_epi8(__m512i(values)));
}
static inline Words gather(const std::uint32_t* table, const std::uint32_t* at) {
  __m512i entries = _mm512_set1_epi32(table[at[0]]);
#pragma GCC unroll 16
  for (int lane = 1; lane < kLanes; ++lane)
    entries = _mm512_mask_set1_epi32(entries, 1 << lane, table[at[lane]]);
  return Words(entries);
}
#elif defined(__AVX2__)
static inline Words shuffle(Words bytes, Words indices) {
  return Words(_mm256_shuffle_epi8(__m256i(bytes), __m256i(indices)));
}
static inline Words repeat(Sixteen bytes) { return Words(_mm256_broadcastsi128_si256(__m128i(bytes))); }
static inline Ints pair_sums(Ints a, Ints b) { return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b))); }
static inline Pairs pair_products(Words positive, Ints inputs) {
  return Pairs(_mm256_maddubs_epi16(__m256i(positive), __m256i(inputs)));
}
static inline Words load_unsigned(const void* from) {
  return Words(_mm256_cvtepu8_epi32(_mm_loadu_si64(from)));
}
static inline void put_bytes(std::int8_t* to, Ints values) {
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128(__m256i(values)), _mm256_extracti128_si256(__m256i(values), 1));
  _mm_storeu_si64(to, _mm_packs_epi16(shorts, shorts));
}
static inline Words gather(const std::uint32_t* table, const std::uint32_t* at) {
  const auto all = [&](int lane) { return __m256i(table[at[lane]] + Words{}); };
  const auto two = [&](int lane) { return _mm256_blend_epi32(all(lane), all(lane + 1), 0xaa); };
  const auto four = [&](int lane) { return _mm256_blend_epi32(two(lane), two(lane + 2), 0xcc); };
  return Words(_mm256_blend_epi32(four(0), four(4), 0xf0));
}
#else
static inline Words shuffle(Words bytes, Words indices) {
  return Words(vqtbl1q_u8(uint8x16_t(bytes), uint8x16_t(indices)));
}
static inline Words repeat(Sixteen bytes) { return Words(bytes); }
static inline Ints pair_sums(Ints a, Ints b) {
  return vpaddq_s32(vmull_s16(vget_low_s16(Pairs(a)), vget_low_s16(Pairs(b))),
                    vmull_high_s16(Pairs(a), Pairs(b)));
}
static inline Words load_unsigned(const void* from) {
  return __builtin_convertvector(load<Bytes>(from), Words) & 0xff;
}
static inline void put_bytes(std::int8_t* to, Ints values) {
  put(to, __builtin_convertvector(values, Bytes));
}
static inline Words gather(const std::uint32_t* table, const std::uint32_t* at) {
  return Words{table[at[0]], table[at[1]], table[at[2]], table[at[3]]};
}
#endif

static inline Ints add_pairs(Ints sum, Ints a, Ints b) {
#if defined(__AVX512VNNI__)
  return Ints(_mm512_dpwssd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
#else
  return sum + pair_sums(a, b);
#endif
}

// Rearranges the bytes within each lane. Each byte of `pattern` is the index of the lane's byte to take.
static inline Words pick(Words bytes, std::uint32_t pattern) {
  return shuffle(bytes, repeat(Sixteen{0, 0, 0, 0, 4, 4, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12}) + pattern);
}
static inline Words spread(Words bytes, int byte) { return pick(bytes, 0x01010101 * byte); }

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) || defined(__aarch64__)

constexpr bool kSumsInPairs = false;

template <bool kWide>
static inline Ints add_products(Ints sum, Words weights, Ints inputs) {
#if defined(__AVX512VNNI__)
  return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(weights), __m512i(inputs)));
#elif defined(__AVXVNNI__)
  return Ints(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(weights), __m256i(inputs)));
#else
  return vdotq_s32(sum, Quads(kWide ? weights ^ 0x80808080 : weights), Quads(inputs));
#endif
}

template <bool kWide>
static inline Ints whole_sum(Ints sum) {
  return sum;
}

// Extracts one signed byte of each lane, in the form that scaled_sum() takes as a factor.
static inline Ints factor_from(Words bytes, int byte) { return Ints(spread(bytes, byte)) >> 24; }
static inline Ints scaled_sum(Ints sum, Ints factor) { return sum * factor; }

#else

// Two neighbouring products are added in 16 bits. For wide weights, inputs are therefore scaled so that two
// neighbours add up to at most 128, which costs normally distributed inputs a third of a bit. Narrower
// weights' sums stay in the two halves of a lane. They may wrap on the way, but with the offset undone they
// fit.
constexpr bool kSumsInPairs = true;

template <bool kWide>
static inline Ints add_products(Ints sum, Words weights, Ints inputs) {
  using Wrapping = std::uint16_t __attribute__((vector_size(kLanes * 4)));
  const Pairs products = pair_products(weights, inputs);
  sum = kWide ? sum + pair_sums(Ints(products), 0x10001 + Ints{}) : Ints(Wrapping(sum) + Wrapping(products));
  asm("" : "+v"(sum));  // Stops the compiler from regrouping a tile's additions and running out of registers.
  return sum;
}

template <bool kWide>
static inline Ints whole_sum(Ints sum) {
  return kWide ? sum : pair_sums(sum, 0x10001 + Ints{});
}

static inline Ints factor_from(Words bytes, int byte) { return Ints(Pairs(spread(bytes, byte)) >> 8); }
static inline Ints scaled_sum(Ints sum, Ints factor) { return pair_sums(sum, factor); }

#endif

// The offset of a wide weight when it is multiplied. ARM multiplies signed bytes, so there the offset is
// removed.
#if defined(__aarch64__)
constexpr int kWideOffset = 0;
#else
constexpr int kWideOffset = 128;
#endif

}  // namespace millrace::engine::cpu
