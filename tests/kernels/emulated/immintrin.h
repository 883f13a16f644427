#pragma once

// Stands in for the compiler's header, so that the kernels for VNNI run on any processor. SIMDe gives the
// instructions their meaning, but for a few that it lacks.
#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_NATIVE
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>

#include <cstdint>

template <typename Byte>
inline __m512i widen_bytes(__m128i bytes) {
  using Wide = std::int32_t __attribute__((vector_size(64)));
  Wide wide;
  for (int i = 0; i < 16; ++i) wide[i] = static_cast<Byte>(bytes[i / 8] >> i % 8 * 8);
  return __m512i(wide);
}
#define _mm512_cvtepi8_epi32 widen_bytes<std::int8_t>
#define _mm512_cvtepu8_epi32 widen_bytes<std::uint8_t>
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32

inline float _mm512_reduce_add_ps(__m512 values) {
  float sum = 0;
  for (int i = 0; i < 16; ++i) sum += values[i];
  return sum;
}

#define __AVX2__ 1
#if defined(EMULATED_AVX512)
#define __AVX512F__ 1
#define __AVX512VNNI__ 1
#else
#define __AVXVNNI__ 1
#endif
