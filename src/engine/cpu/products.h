#pragma once

#include <map>

#include "engine/cpu/multiplication.h"

namespace millrace::engine::cpu {

// The packed layout of `matrix`, pointing at its data. Empty if the kernels cannot multiply the matrix.
std::optional<PackedMatrix> layout_of(const ggml_tensor& matrix, const Kernels& kernels);
void mark_packed(ggml_tensor& matrix);

// Takes over every node that uses a packed matrix, with the bias, residual or gating that follows it.
class MatmulRewriter {
 public:
  explicit MatmulRewriter(GraphEditor& graph) : graph_(graph), shares_(graph.keep<TaskShares>()) {}

  // Replaces `node` if it can, and returns whether it did. Throws Error if the node uses a packed matrix in
  // an unsupported way.
  bool replace(ggml_tensor* node);
  // Makes a matmul whose matrix is packed read a copy in ggml's layout instead. Returns whether the matrix
  // was packed.
  bool unpack_matrix(ggml_tensor* node);

 private:
  ggml_tensor* rounded(ggml_tensor* input, Rounding rounding);
  void multiply(ggml_tensor* node);
  bool join_last(const ggml_tensor* input, const Multiplication& work, ggml_tensor* node, ggml_tensor* bias);
  bool gate_last(ggml_tensor* node);
  void look_up(ggml_tensor* node);

  GraphEditor& graph_;
  TaskShares& shares_;
  std::map<std::pair<const ggml_tensor*, Rounding>, ggml_tensor*> rounded_;
  Multiplication* last_ = nullptr;
  ggml_tensor* last_node_ = nullptr;
};

}  // namespace millrace::engine::cpu
