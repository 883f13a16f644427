#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "base/random.h"
#include "model/gguf.h"
#include "model/hyperparameters.h"

namespace millrace::model {

// A three-layer model of random bytes, to spoil before encoding it.
struct TinyModel {
  Metadata metadata;
  std::vector<Tensor> tensors;

  explicit TinyModel(std::string_view family = "llama", bool tied_head = false) {
    const Hyperparameters model{.name = "tiny",
                                .family = &family_named(family),
                                .layers = 3,
                                .width = 32,
                                .heads = 4,
                                .kv_heads = family == "gpt2" ? 4 : 2,
                                .head_size = 8,
                                .feed_forward = 32,
                                .experts = family == "qwen3moe" ? 2 : 0,
                                .active_experts = 1,
                                .expert_feed_forward = 32,
                                .vocabulary = 5,
                                .context = 16,
                                .norm_epsilon = 1e-5F,
                                .rope = {.dimensions = 8, .original_context = 16},
                                .tied_head = tied_head};
    metadata = gguf_keys(model, "test");
    tensors = shape_of(model, Quantization::kQ8_0).tensors;
  }

  Tensor& tensor(std::string_view name) { return *std::ranges::find(tensors, name, &Tensor::name); }

  std::string encode() {
    std::string bytes = encode_gguf_header(metadata, tensors);
    for (const Tensor& tensor : tensors) {
      Random random(std::hash<std::string>()(tensor.name));
      for (std::uint64_t i = 0; i < tensor.bytes; ++i) bytes += static_cast<char>(random.next());
      bytes.resize(padded(bytes.size()));
    }
    return bytes;
  }
};

}  // namespace millrace::model
