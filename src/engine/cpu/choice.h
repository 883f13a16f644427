#pragma once

#include <string>
#include <vector>

#include "engine/cpu/kernels.h"

namespace millrace::engine::cpu {

struct NamedKernels {
  std::string name;
  const Kernels* kernels;  // Null for ggml's own.
};

// The kernel sets that this processor can run, the best first.
std::vector<NamedKernels> usable_kernels();

// The widest set that this processor runs, unless $MILLRACE_KERNELS names one: avx512, avx512bw, avxvnni,
// avx2, portable, or ggml, which gives null and so runs the GPUs' graph on the CPU. Throws InputError for one
// that cannot run here.
const Kernels* chosen_kernels();

}  // namespace millrace::engine::cpu
