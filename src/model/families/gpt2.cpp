#include <algorithm>

#include "model/config.h"
#include "model/hyperparameters.h"

namespace millrace::model {
namespace {

void read_gpt2_config(const Config& config, Hyperparameters& model) {
  const std::string activation = config.text("activation_function", "gelu_new");
  if (activation != "gelu_new" && activation != "gelu_pytorch_tanh" && activation != "gelu_fast") {
    config.refuse("activation_function", "'" + activation + "' is not supported; gelu_new is");
  }
  if (!config.flag("scale_attn_weights", true)) config.refuse("scale_attn_weights", "must be true");
  if (config.flag("scale_attn_by_inverse_layer_idx", false)) {
    config.refuse("scale_attn_by_inverse_layer_idx", "must be false");
  }
  model.layers = config.integer("n_layer");
  model.width = config.integer("n_embd");
  model.heads = model.kv_heads = config.integer("n_head");
  model.head_size = model.width / std::max(model.heads, 1);
  model.feed_forward = config.integer("n_inner", 4 * std::clamp(model.width, 0, 1 << 28));
  model.vocabulary = config.integer("vocab_size");
  model.context = config.integer("n_positions", 1024);
  model.norm_epsilon = static_cast<float>(config.number("layer_norm_epsilon", 1e-5));
  model.tied_head = config.flag("tie_word_embeddings", true);
}

}  // namespace

Family gpt2_family() {
  return {
      .name = "gpt2",
      .architectures = {"GPT2LMHeadModel"},
      .model_types = {"gpt2"},
      .read_config = read_gpt2_config,
      .epsilon_key = "attention.layer_norm_epsilon",
      .rotates = false,
      .has_biases = true,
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
