#pragma once

#include "engine/operations.h"

// The forward pass, for every family and device, as ggml graph nodes.
namespace millrace::engine {

struct Network {
  ggml_context* context;
  const model::Shape& shape;
  const Weights& weights;
  Operations& operations;

  ggml_tensor* layer(int index, ggml_tensor* x) const;  // `index` counts from the first held.
  ggml_tensor* head(ggml_tensor* x) const;
};

// No layer's description takes more.
inline std::size_t tensors_per_layer(const model::Shape& shape) { return 128 + 2 * shape.active_experts; }

}  // namespace millrace::engine
