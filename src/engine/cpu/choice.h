#pragma once

#include "engine/cpu/kernels.h"

namespace millrace::engine::cpu {

// The widest set that this processor runs, unless $MILLRACE_KERNELS names one: avx512, avx512bw, avxvnni,
// avx2, portable, or ggml, which gives null and so runs the GPUs' graph on the CPU. Throws InputError for one
// that cannot run here.
const Kernels* chosen_kernels();

}  // namespace millrace::engine::cpu
