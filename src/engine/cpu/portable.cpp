#include "engine/cpu/kernel_set.h"

namespace millrace::engine::cpu {

constinit const Kernels kPortableKernels = kernels_without_matrices("128-bit");

}  // namespace millrace::engine::cpu
