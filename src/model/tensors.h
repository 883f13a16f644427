#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "model/shape.h"

// Tensors have llama.cpp's names, and dimensions in ggml's order: the row length first. ModelFile refuses
// any tensor that is not listed here or has other dimensions. Norms and biases are F32.
//
//   embedding  token_embd.weight; position_embd.weight with learned positions
//   blk.N.     attn_norm; attn_qkv (Q, K, V in turn) or attn_q, attn_k, attn_v; attn_q_norm and attn_k_norm
//              (per head, before RoPE); attn_output; ffn_norm; then ffn_gate (if gated), ffn_up, ffn_down, or
//              ffn_gate_inp (the router), ffn_gate_exps, ffn_up_exps, ffn_down_exps
//   head       output_norm; output.weight unless tied
//
// Each module has ".weight". Layer norms have ".bias"; a layer's dense matrices may.
namespace millrace::model {

using Dims = std::array<std::int64_t, 4>;  // Unused ones are 1.

struct Tensor {
  std::string name;
  int type = 0;  // A ggml_type.
  Dims dims{1, 1, 1, 1};
  std::size_t file = 0;      // In ModelFile::files().
  std::uint64_t offset = 0;  // From the start of that file; a multiple of 32 unless the file says otherwise.
  std::uint64_t bytes = 0;
};

// What is sent to a worker as one small GGUF file.
struct Part {
  enum class Kind { kMetadata, kEmbedding, kLayer, kHead };
  Kind kind = Kind::kMetadata;
  int layer = 0;

  [[nodiscard]] std::string name() const;  // "metadata", "embedding", "layer 3", "head"
  auto operator<=>(const Part&) const = default;
};

// The metadata, the layers, and the ends that `range` touches. A tied head needs the embedding too.
std::vector<Part> parts_for(const Shape& shape, LayerRange range);

// The part that a tensor of this name is in. Empty for a layer number that is not written plainly.
std::optional<Part> part_of(std::string_view tensor_name);

// The dimensions that `shape` gives a tensor. Empty if such a model has no tensor of that name.
std::optional<Dims> expected_dims(const Shape& shape, std::string_view name);

// Throws InputError, naming `source`, unless `tensors` are exactly what `part` of such a model can hold.
void check_part(const Shape& shape, Part part, const std::vector<const Tensor*>& tensors,
                std::string_view source);

// A model's tensors, leaving out optional biases, as importing it with `quantization` stores them.
std::vector<Tensor> plan_tensors(const Shape& shape, Quantization quantization);
Tensor plan_tensor(const Shape& shape, std::string name, const Dims& dims, Quantization quantization);

// Fills in the sizes and the weight type of `shape` from all of its tensors.
void measure_weights(Shape& shape, const std::vector<Tensor>& tensors);

std::string describe(const Dims& dims);  // "768 x 2304"

}  // namespace millrace::model
