#pragma once

#include <optional>
#include <vector>

#include "engine/cpu/graph_editor.h"

namespace millrace::engine::cpu {

// The operator for one or more matmuls of the same input. Its node's first two sources are that input,
// rounded as the matrices need, and perhaps a residual.
struct Multiplication {
  // The index of the node's source that has each token's experts. Beside a GPU, that source is a copy of
  // `chosen`.
  static constexpr int kChosenPlace = 2;

  // The matrix of one of the matmuls, with its bias and its result.
  struct Factor {
    PackedMatrix matrix;
    const ggml_tensor* bias;  // A row for each expert. May be null.
    const ggml_tensor* out;
  };

  const Kernels& kernels;
  TaskShares& shares;  // One object serves the whole graph.
  std::vector<Factor> factors;
  int matrices = 1;  // The number of matrices in each factor: one for each expert or head.
  int input_tokens = 0;
  // Each token's experts. If this is null, the input's rows are divided among the matrices in order.
  const ggml_tensor* chosen = nullptr;
  // If set, the first factor's result gates the second's, and the outcome goes to the first's `out`.
  std::optional<Gating> gating;
  const Multiplication* following = nullptr;

  void operator()(const ggml_tensor* node, Share share) const;
};

}  // namespace millrace::engine::cpu
