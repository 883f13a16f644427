#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// Vectors as wide as the instruction set that the including file is compiled for. The kernels have internal
// linkage and call no inline library function, so the linker cannot pick one set's code for another's caller.
namespace millrace::engine::cpu {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(kLanes * 4)));
using Four = float __attribute__((vector_size(16)));
using Ints = std::int32_t __attribute__((vector_size(kLanes * 4)));
using Words = std::uint32_t __attribute__((vector_size(kLanes * 4)));
using Shorts = std::uint16_t __attribute__((vector_size(kLanes * 2)));
using Bytes = std::int8_t __attribute__((vector_size(kLanes)));

constexpr float kInfinity = __builtin_inff();
constexpr int kLineBytes = 64;

static constexpr int lesser(int a, int b) { return a < b ? a : b; }
static constexpr int larger(int a, int b) { return a < b ? b : a; }

template <typename Vector = Floats>
static inline Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <typename Vector>
static inline void put(void* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

// Loads the first `count` lanes, and fills the rest with zeros.
static inline Floats load_some(const float* from, int count) {
  if (count >= kLanes) return load(from);
  Floats vector{};
  for (int i = 0; i < count; ++i) vector[i] = from[i];
  return vector;
}

static inline void put_some(float* to, Floats vector, int count) {
  if (count >= kLanes) return put(to, vector);
  for (int i = 0; i < count; ++i) to[i] = vector[i];
}

// Forces a value into a register. Without this the compiler may load it again for each use, or rework the
// code that made it into something slower.
static inline Floats in_register(Floats value) {
#if defined(__FMA__) && !defined(__AVX512F__)
  asm("" : "+x"(value));
#endif
  return value;
}

static inline Floats splat(float value) { return value - Floats{}; }
static inline Floats greater(Floats a, Floats b) { return a > b ? a : b; }
static inline Floats magnitude(Floats a) { return Floats(Ints(a) & 0x7fffffff); }
static inline Floats to_floats(Ints a) { return __builtin_convertvector(a, Floats); }

// Rounds to the nearest integer. Magnitudes must be under 2^22.
static inline Ints round_to_ints(Floats a) { return Ints(a + 0x1.8p23F) - Ints(splat(0x1.8p23F)); }

#if defined(__AVX512F__)
static inline Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
static inline Floats load_halves(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
static inline Floats load_bytes(const void* from) {
  return to_floats(Ints(_mm512_cvtepi8_epi32(load<__m128i>(from))));
}
static inline Words load_shorts(const void* from) {
  return Words(_mm512_cvtepu16_epi32(load<__m256i>(from)));
}
static inline float sum_of(Floats a) { return _mm512_reduce_add_ps(a); }
static inline float greatest_of(Floats a) { return _mm512_reduce_max_ps(a); }
#else
#if defined(__AVX2__)
static inline Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
static inline Floats load_halves(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
static inline Floats load_bytes(const void* from) {
  return to_floats(Ints(_mm256_cvtepi8_epi32(_mm_loadu_si64(from))));
}
static inline Words load_shorts(const void* from) {
  return Words(_mm256_cvtepu16_epi32(load<__m128i>(from)));
}
#else
static inline Floats load_bytes(const void* from) {
  return __builtin_convertvector(load<Bytes>(from), Floats);
}
static inline Words load_shorts(const void* from) {
  return __builtin_convertvector(load<Shorts>(from), Words);
}
#if defined(__aarch64__)
using Halves = _Float16 __attribute__((vector_size(kLanes * 2)));
static inline Floats fused(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
static inline Floats load_halves(const void* from) {
  return __builtin_convertvector(load<Halves>(from), Floats);
}
#else
static inline Floats fused(Floats a, Floats b, Floats c) { return a * b + c; }
// Finite values only. Multiplying by 2^112 moves the exponent's bias, and is right for subnormals too.
static inline Floats load_halves(const void* from) {
  const Words bits = load_shorts(from);
  return Floats(((bits & 0x8000) << 16) | ((bits & 0x7fff) << 13)) * 0x1p112F;
}
#endif
#endif
template <typename Combine>
static inline Four reduce(Floats a, const Combine& combine) {
  Four parts[kLanes / 4];
  put(parts, a);
  Four four = kLanes == 8 ? combine(parts[0], parts[kLanes / 8]) : parts[0];
  four = combine(four, __builtin_shufflevector(four, four, 2, 3, 0, 1));
  return combine(four, __builtin_shufflevector(four, four, 1, 0, 3, 2));
}
static inline float sum_of(Floats a) {
  return reduce(a, [](Four x, Four y) { return x + y; })[0];
}
static inline float greatest_of(Floats a) {
  return reduce(a, [](Four x, Four y) { return x > y ? x : y; })[0];
}
#endif

template <int... kLane>
static inline Floats fold(Floats a, Floats b, std::integer_sequence<int, kLane...> /*lanes*/) {
  // Within each four lanes: the sums of a's pairs, and then of b's.
  constexpr auto kFirst = [](int lane) { return lane / 4 * 4 + lane % 2 * 2 + lane / 2 % 2 * kLanes; };
  return __builtin_shufflevector(a, b, kFirst(kLane)...) +
         __builtin_shufflevector(a, b, (kFirst(kLane) + 1)...);
}

// The sum of each vector's lanes.
static inline Four sums_of(const Floats (&vectors)[4]) {
  constexpr auto kAll = std::make_integer_sequence<int, kLanes>();
  const Floats folded = fold(fold(vectors[0], vectors[1], kAll), fold(vectors[2], vectors[3], kAll), kAll);
  Four parts[kLanes / 4];
  put(parts, folded);
  for (int i = 1; i < kLanes / 4; ++i) parts[0] += parts[i];
  return parts[0];
}

// Calls work<n>(first) for runs of n items: as many of kMost as there are, and then the rest.
template <int kMost, typename Work>
__attribute__((always_inline)) static inline void for_each_tile(int count, const Work& work, int first = 0) {
  for (; first + kMost <= count; first += kMost) work.template operator()<kMost>(first);
  if constexpr (kMost > 1) for_each_tile<kMost - 1>(count, work, first);
}

// e^x to a relative 2e-7. It is 0 below -80, which keeps subnormals out, and stops growing at 80.
__attribute__((always_inline)) static inline Floats exponential(Floats x) {
  const Floats clamped = x > 80.0F ? splat(80.0F) : greater(x, splat(-80.0F));
  const Ints n = round_to_ints(clamped * 1.44269504F);
  const Floats r =
      fused(to_floats(n), splat(2.12194440e-4F), fused(to_floats(n), splat(-0.693359375F), clamped));
  Floats series = splat(1.0F / 720);
  constexpr float kTerms[] = {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F};
  for (const float term : kTerms) series = fused(series, r, splat(term));
  return x < -80.0F ? Floats{} : series * Floats((n + 127) << 23);
}

}  // namespace millrace::engine::cpu
