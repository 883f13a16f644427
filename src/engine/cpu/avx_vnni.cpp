#if defined(__x86_64__)

#include "engine/cpu/attention_kernels.h"
#include "engine/cpu/matrix_kernels.h"
#include "engine/cpu/row_kernels.h"

namespace millrace::engine::cpu {

const Kernels kAvxVnniKernels{"AVX-VNNI", normalise, swiglu, gelu, rotate, attend, quantize, multiply};

}  // namespace millrace::engine::cpu

#endif
