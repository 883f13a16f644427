#include "engine/cpu/attention_kernels.h"
#include "engine/cpu/row_kernels.h"

namespace millrace::engine::cpu {

const Kernels kPortableKernels{"128-bit", normalise, swiglu, gelu, rotate, attend, nullptr, nullptr};

}  // namespace millrace::engine::cpu
