#if defined(__x86_64__)

#include "engine/cpu/attention_kernels.h"
#include "engine/cpu/matrix_kernels.h"
#include "engine/cpu/row_kernels.h"

namespace millrace::engine::cpu {

const Kernels kAvx512BwKernels{"AVX-512 BW", normalise, swiglu, gelu, rotate, attend, quantize, multiply};

}  // namespace millrace::engine::cpu

#endif
