#pragma once

#include <optional>
#include <vector>

#include "engine/cpu/graph_editor.h"

namespace millrace::engine::cpu {

// The operator for one or more products of the same input. Its first two sources are that input, rounded as
// the matrices need, and perhaps a residual.
struct Multiplication {
  // The source that has each token's experts. Beside a GPU, it is a copy of `chosen`.
  static constexpr int kChosenPlace = 2;

  struct Factor {
    PackedMatrix matrix;
    const ggml_tensor* bias;  // A row for each expert. May be null.
    const ggml_tensor* out;
  };

  const Kernels& kernels;
  TaskShares& shares;  // One for the graph.
  std::vector<Factor> factors;
  int matrices = 1;  // In each factor: its experts, or its heads.
  int input_tokens = 0;
  const ggml_tensor* chosen =
      nullptr;                   // Each token's experts. Without them, the tokens go in turn to the matrices.
  std::optional<Gating> gating;  // Of the first factor's result and the second's, into the first's `out`.
  const Multiplication* following = nullptr;

  void operator()(const ggml_tensor* node, Share share) const;
};

}  // namespace millrace::engine::cpu
