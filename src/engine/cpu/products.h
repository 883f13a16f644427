#pragma once

#include <map>

#include "engine/cpu/multiplication.h"

namespace millrace::engine::cpu {

// With its data; empty if the kernels cannot multiply it.
std::optional<PackedMatrix> layout_of(const ggml_tensor& matrix, const Kernels& kernels);
void mark_packed(ggml_tensor& matrix);

// Takes over every node that uses a packed matrix, with the bias, residual or gating that follows it.
class ProductRewriter {
 public:
  explicit ProductRewriter(GraphEditor& graph) : graph_(graph), shares_(graph.keep<TaskShares>()) {}

  // Returns whether it did. Throws Error if the node cannot use a packed matrix that it has.
  bool replace(ggml_tensor* node);
  // If the product's matrix is packed, it reads a copy in ggml's layout instead. Returns whether it was.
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
