#if defined(__x86_64__)

#include "engine/cpu/kernel_set.h"

namespace millrace::engine::cpu {

constinit const Kernels kAvxVnniKernels = all_kernels("AVX-VNNI");

}  // namespace millrace::engine::cpu

#endif
