#include "engine/network.h"

#include "engine/cpu/operations.h"

namespace millrace::engine {
namespace {

// Every output of the matrices, in order. A residual needs there to be only one.
std::vector<ggml_tensor*> multiply(ggml_context* context, const std::vector<Matrix>& matrices, ggml_tensor* x,
                                   ggml_tensor* residual = nullptr) {
  std::vector<ggml_tensor*> outputs;
  for (const Matrix& matrix : matrices) {
    ggml_tensor* product = nullptr;
    if (matrix.plain == nullptr) {
      product = cpu::multiply_packed(context, matrix, x, residual);
    } else {
      product = ggml_mul_mat(context, matrix.plain, x);
      if (matrix.bias != nullptr) product = ggml_add(context, product, matrix.bias);
      if (residual != nullptr) product = ggml_add(context, product, residual);
    }
    if (matrix.output_rows.size() == 1) {
      outputs.push_back(product);
      continue;
    }
    std::size_t offset = 0;
    for (const int rows : matrix.output_rows) {
      outputs.push_back(ggml_view_2d(context, product, rows, product->ne[1], product->nb[1], offset));
      offset += rows * sizeof(float);
    }
  }
  return outputs;
}

ggml_tensor* mix_experts(ggml_context* context, const model::Shape& shape, const LayerWeights& layer,
                         ggml_tensor* x, ggml_tensor* residual) {
  const std::int64_t tokens = x->ne[1];
  const int active = shape.active_experts;
  ggml_tensor* odds = ggml_soft_max(context, multiply(context, layer.router, x)[0]);
  ggml_tensor* chosen = ggml_argsort_top_k(context, odds, active);
  ggml_tensor* shares =
      ggml_get_rows(context, ggml_reshape_3d(context, odds, 1, shape.experts, tokens), chosen);
  if (shape.normalize_experts) {
    shares = ggml_reshape_2d(context, shares, active, tokens);
    shares = ggml_reshape_3d(context, ggml_div(context, shares, ggml_sum_rows(context, shares)), 1, active,
                             tokens);
  }
  x = ggml_reshape_3d(context, x, shape.width, 1, tokens);
  ggml_tensor* hidden = ggml_swiglu_split(context, ggml_mul_mat_id(context, layer.expert_gate, x, chosen),
                                          ggml_mul_mat_id(context, layer.expert_up, x, chosen));
  ggml_tensor* parts = ggml_mul(context, ggml_mul_mat_id(context, layer.expert_down, hidden, chosen), shares);
  for (int i = 0; i < active; ++i) {
    residual = ggml_add(context, residual,
                        ggml_view_2d(context, parts, shape.width, tokens, parts->nb[2], i * parts->nb[1]));
  }
  return residual;
}

}  // namespace

ggml_tensor* Network::layer(int index, ggml_tensor* x) const {
  const LayerWeights& layer = weights.layers[index];
  const auto qkv =
      multiply(context, layer.query_key_value, operations.normalise(context, x, layer.attention_norm));
  x = multiply(context, layer.attention_output, operations.attend(context, index, qkv[0], qkv[1], qkv[2]),
               x)[0];

  ggml_tensor* normalised = operations.normalise(context, x, layer.feed_forward_norm);
  if (!layer.router.empty()) return mix_experts(context, shape, layer, normalised, x);
  const auto gate_up = multiply(context, layer.gate_up, normalised);
  ggml_tensor* hidden =
      operations.activate(context, gate_up.size() == 2 ? gate_up[0] : nullptr, gate_up.back());
  return multiply(context, layer.down, hidden, x)[0];
}

ggml_tensor* Network::head(ggml_tensor* x) const {
  return multiply(context, weights.head, operations.normalise(context, x, weights.head_norm))[0];
}

}  // namespace millrace::engine
