#pragma once

#include "engine/cpu/attention_kernels.h"
#include "engine/cpu/recurrence_kernels.h"
#include "engine/cpu/row_kernels.h"

namespace millrace::engine::cpu {

static constexpr Kernels kernels_without_matrices(const char* name) {
  return {name, normalise, gate, gelu, rotate, weigh, attend, delta_rule, kBand, convolve};
}

}  // namespace millrace::engine::cpu

#if defined(__AVX2__) || defined(__ARM_FEATURE_DOTPROD)

#include "engine/cpu/matrix_kernels.h"
#include "engine/cpu/rounding_kernels.h"

namespace millrace::engine::cpu {

static constexpr Kernels all_kernels(const char* name) {
  Kernels kernels = kernels_without_matrices(name);
  kernels.strip_rows = kStripRows;
  kernels.round = round_block;
  kernels.multiply = multiply;
  kernels.place = place;
  return kernels;
}

}  // namespace millrace::engine::cpu

#endif
