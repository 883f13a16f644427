#if defined(__x86_64__)

#include "engine/cpu/kernel_set.h"

namespace millrace::engine::cpu {

constinit const Kernels kAvx512Kernels = all_kernels("AVX-512 VNNI");

}  // namespace millrace::engine::cpu

#endif
