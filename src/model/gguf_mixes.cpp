#include "model/gguf_mixes.h"

#include <ggml.h>

#include <algorithm>

namespace millrace::model {
namespace {

struct Mix {
  std::string_view name;
  ggml_type usual;
  // The type of value and down projections: in all layers if `in_all_layers`, or else in half of them.
  ggml_type sensitive;
  bool in_all_layers = false;
};

constexpr Mix kMixes[] = {
    {"bf16", GGML_TYPE_BF16, GGML_TYPE_BF16},       {"q6_k", GGML_TYPE_Q6_K, GGML_TYPE_Q6_K},
    {"q5_k_m", GGML_TYPE_Q5_K, GGML_TYPE_Q6_K},     {"q5_k_s", GGML_TYPE_Q5_K, GGML_TYPE_Q5_K},
    {"q4_k_m", GGML_TYPE_Q4_K, GGML_TYPE_Q6_K},     {"q4_k_s", GGML_TYPE_Q4_K, GGML_TYPE_Q4_K},
    {"iq4_xs", GGML_TYPE_IQ4_XS, GGML_TYPE_IQ4_XS}, {"q3_k_m", GGML_TYPE_Q3_K, GGML_TYPE_Q4_K, true},
    {"q3_k_s", GGML_TYPE_Q3_K, GGML_TYPE_Q3_K},     {"q2_k", GGML_TYPE_Q2_K, GGML_TYPE_Q3_K, true}};

// The layers that get more bits are the first and last eighth, and every third in between.
bool gets_more_bits(int layer, int layers) {
  return layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2;
}

ggml_type type_in(const Mix& mix, const Shape& shape, const Tensor& tensor) {
  if (mix.usual == GGML_TYPE_BF16) return mix.usual;
  const llama::Weight& weight = shape.traits.weights.at(tensor.name);
  const auto has = [&](const char* word) { return tensor.name.find(word) != std::string::npos; };
  const bool is_sensitive = has("attn_v.") || has("ffn_down") || (mix.in_all_layers && has("attn_output"));
  ggml_type type = mix.usual;
  if (is_sensitive && (mix.in_all_layers || gets_more_bits(weight.layer, shape.layers))) type = mix.sensitive;
  if (weight.layer < 0 && weight.multiplied_share > 0) type = GGML_TYPE_Q6_K;
  if (tensor.dims[0] % ggml_blck_size(type) == 0) return type;
  if (type == GGML_TYPE_Q6_K) return GGML_TYPE_Q8_0;
  return type == GGML_TYPE_Q5_K ? GGML_TYPE_Q5_1 : type == GGML_TYPE_Q4_K ? GGML_TYPE_Q5_0 : GGML_TYPE_Q4_0;
}

}  // namespace

std::vector<std::string> gguf_mix_names() {
  std::vector<std::string> names;
  for (const Mix& mix : kMixes) names.emplace_back(mix.name);
  return names;
}

Shape in_gguf_mix(const Shape& shape, std::string_view mix) {
  const Mix& chosen = *std::ranges::find(kMixes, mix, &Mix::name);
  std::vector<Tensor> tensors = quantized(shape, Quantization::kQ8_0).tensors;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (shape.tensors[i].type == kMxfp4) tensors[i] = shape.tensors[i];
    if (tensors[i].type != kQ8_0 || !shape.traits.weights.contains(tensors[i].name)) continue;
    tensors[i] = make_tensor(tensors[i].name, type_in(chosen, shape, tensors[i]), tensors[i].dims);
  }
  Shape mixed = examine_again(shape.keys, std::move(tensors), shape.vocabulary);
  mixed.name = shape.name;
  return mixed;
}

}  // namespace millrace::model
