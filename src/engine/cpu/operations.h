#pragma once

#include "engine/operations.h"

// Our kernels as custom operators, which ggml's CPU backend runs on its threads.
namespace millrace::engine::cpu {

PageLayout page_layout(const model::Shape& shape, KvType type);

// `shape` and `weights` must outlive the result.
std::unique_ptr<Operations> make_operations(const model::Shape& shape, const Weights& weights, KvSize kv,
                                            const Kernels& kernels);

// matrix * x + bias + residual, which may be null. Both tensors are contiguous.
ggml_tensor* multiply_packed(ggml_context* context, const Matrix& matrix, ggml_tensor* x,
                             ggml_tensor* residual);

}  // namespace millrace::engine::cpu
