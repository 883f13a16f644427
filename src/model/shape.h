#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"
#include "base/types.h"
#include "model/family.h"

namespace millrace::model {

// How imported matrices are stored.
enum class Quantization { kF32, kF16, kQ8_0, kQ4_0 };

// "f32", "f16", "q8_0" or "q4_0", in any letter case. Throws InputError otherwise.
Quantization parse_quantization(std::string_view text);
std::string_view name_of(Quantization quantization);

// The arguments of ggml_rope_ext.
struct Rope {
  int dimensions = 0;
  int original_context = 0;
  float base = 10000;
  float frequency_scale = 1;  // Below 1 for linear and YaRN scaling.
  float extrapolation = 0;    // ext_factor: 1 for YaRN.
  float attention_factor = 1;
  float beta_fast = 32;
  float beta_slow = 1;
  std::vector<float> frequency_factors;  // Llama 3's scaling: dimensions / 2 divisors. Usually empty.
};

// What planning and the engine know of a model besides its weights.
struct Shape {
  std::string name;
  const Family* family = nullptr;  // Never null in a Shape from this folder's functions.

  int layers = 0;
  int width = 0;
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  int feed_forward = 0;
  int experts = 0;
  int active_experts = 0;
  int expert_feed_forward = 0;
  bool normalize_experts = true;  // The chosen experts' softmax weights are scaled to add up to 1.
  int vocabulary = 0;
  int context = 0;  // The most tokens that are computed correctly: a sliding window cuts it down.
  float norm_epsilon = 0;
  Rope rope;

  bool tied_head = false;   // The head multiplies by the token embedding.
  std::string weight_type;  // The ggml type that most of the layers are in: "q8_0", "q4_K".
  std::vector<std::uint64_t> layer_bytes;
  std::uint64_t embedding_bytes = 0;  // Learned positions included.
  std::uint64_t head_bytes = 0;       // Its own tensors: only the final norm, when tied.

  // What a worker holding `range` loads: the embedding with the first layer, the head with the last.
  [[nodiscard]] std::uint64_t weight_bytes(LayerRange range) const;
  [[nodiscard]] std::uint64_t weight_bytes() const { return weight_bytes({0, layers}); }

  // Matrix weights. A token is multiplied by the active ones, at two operations each.
  [[nodiscard]] std::uint64_t layer_parameters() const;
  [[nodiscard]] std::uint64_t active_layer_parameters() const;
  [[nodiscard]] std::uint64_t head_parameters() const;
  [[nodiscard]] std::uint64_t active_parameters() const;  // Of all layers and the head.

  // Keys and values, in F16.
  [[nodiscard]] std::uint64_t kv_bytes_per_token_layer() const;
};

// Throws InputError, naming `source`, if the dimensions contradict each other or are out of all proportion.
void check_dimensions(const Shape& shape, std::string_view source);

// From a Hugging Face config.json. Throws InputError for an unknown family or an unsupported setting.
Shape shape_from_config(const fs::path& config_json, Quantization quantization = Quantization::kF16);

// Well-known models, such as "llama2-70b", for planning without any download. Letter case is ignored.
std::optional<Shape> builtin_shape(std::string_view name, Quantization quantization = Quantization::kF16);
std::vector<std::string> builtin_shape_names();

}  // namespace millrace::model
