#if defined(__x86_64__)

#include "engine/cpu/kernel_set.h"

namespace millrace::engine::cpu {

constinit const Kernels kAvx2Kernels = all_kernels("AVX2");

}  // namespace millrace::engine::cpu

#endif
