#include <algorithm>

#include "model/config.h"
#include "model/shape.h"

namespace millrace::model {
namespace {

void read_gpt2_config(const Config& config, Shape& shape) {
  const std::string activation = config.text("activation_function", "gelu_new");
  if (activation != "gelu_new" && activation != "gelu_pytorch_tanh" && activation != "gelu_fast") {
    config.refuse("activation_function", "'" + activation + "' is not supported; gelu_new is");
  }
  if (!config.flag("scale_attn_weights", true)) config.refuse("scale_attn_weights", "must be true");
  if (config.flag("scale_attn_by_inverse_layer_idx", false)) {
    config.refuse("scale_attn_by_inverse_layer_idx", "must be false");
  }
  shape.layers = config.integer("n_layer");
  shape.width = config.integer("n_embd");
  shape.heads = shape.kv_heads = config.integer("n_head");
  shape.head_size = shape.width / std::max(shape.heads, 1);
  shape.feed_forward = config.integer("n_inner", 4 * std::clamp(shape.width, 0, 1 << 28));
  shape.vocabulary = config.integer("vocab_size");
  shape.context = config.integer("n_positions", 1024);
  shape.norm_epsilon = static_cast<float>(config.number("layer_norm_epsilon", 1e-5));
  shape.tied_head = config.flag("tie_word_embeddings", true);
}

}  // namespace

Family gpt2_family() {
  return {
      .name = "gpt2",
      .architectures = {"GPT2LMHeadModel"},
      .model_types = {"gpt2"},
      .traits = {Norm::kLayer, Positions::kLearned, Activation::kGelu},
      .read_config = read_gpt2_config,
      .required_tensors = {"attn_qkv.weight", "attn_qkv.bias", "attn_output.bias", "ffn_up.bias",
                           "ffn_down.bias"},
      .body_prefix = "transformer.",
      .layer_prefix = "h.",
      .end_modules = {{"wte", "token_embd"},
                      {"wpe", "position_embd"},
                      {"ln_f", "output_norm"},
                      {"lm_head", "output"}},
      .layer_modules = {{"ln_1", "attn_norm"},
                        {"attn.c_attn", "attn_qkv"},
                        {"attn.c_proj", "attn_output"},
                        {"ln_2", "ffn_norm"},
                        {"mlp.c_fc", "ffn_up"},
                        {"mlp.c_proj", "ffn_down"}},
      .transposed_layers = true,
  };
}

}  // namespace millrace::model
