#if defined(__aarch64__)

#include "engine/cpu/kernel_set.h"

namespace millrace::engine::cpu {

constinit const Kernels kNeonKernels = all_kernels("NEON with dot products");

}  // namespace millrace::engine::cpu

#endif
