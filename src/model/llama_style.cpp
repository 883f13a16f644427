#include "model/llama_style.h"

#include <algorithm>
#include <cmath>
#include <format>
#include <numbers>

namespace millrace::model {
namespace {

// Llama 3 leaves short waves alone, stretches long ones by `factor`, and blends those in between.
std::vector<float> llama3_factors(const Config& scaling, const Rope& rope) {
  const double factor = scaling.number("factor");
  const double low = scaling.number("low_freq_factor");
  const double high = scaling.number("high_freq_factor");
  std::vector<float> factors;
  for (int i = 0; i < rope.dimensions; i += 2) {
    const double wavelength = 2 * std::numbers::pi * std::pow(rope.base, 1.0 * i / rope.dimensions);
    const double turns = rope.original_context / wavelength;
    const double kept = turns >= high ? 1 : turns <= low ? 0 : (turns - low) / (high - low);
    factors.push_back(static_cast<float>(1 / (kept + (1 - kept) / factor)));
  }
  return factors;
}

void read_yarn(const Config& scaling, Hyperparameters& model) {
  if (!scaling.flag("truncate", true)) scaling.refuse("truncate", "is false, which is not supported");
  Rope& rope = model.rope;
  const double factor = scaling.number("factor", 1.0 * model.context / rope.original_context);
  if (factor < 1) scaling.refuse("factor", "must be at least 1");
  const auto gain = [&](double weight) { return 1 + 0.1 * weight * std::log(factor); };
  const double weight = scaling.number("mscale", 0);
  const double overall_weight = scaling.number("mscale_all_dim", 0);
  const double implied = weight != 0 && overall_weight != 0 ? gain(weight) / gain(overall_weight) : gain(1);
  rope.frequency_scale = static_cast<float>(1 / factor);
  rope.extrapolation = 1;
  // ggml applies the standard gain itself.
  rope.attention_factor = static_cast<float>(scaling.number("attention_factor", implied) / gain(1));
  rope.beta_fast = static_cast<float>(scaling.number("beta_fast", rope.beta_fast));
  rope.beta_slow = static_cast<float>(scaling.number("beta_slow", rope.beta_slow));
  model.context = std::max(model.context, static_cast<int>(std::min(factor * rope.original_context, 1e9)));
}

void read_rope(const Config& config, Hyperparameters& model) {
  const Config scaling = config.section(config.has("rope_scaling") ? "rope_scaling" : "rope_parameters");
  const auto setting = [&](std::string_view key, double fallback) {
    return scaling.number(key, config.section("rope_parameters").number(key, config.number(key, fallback)));
  };
  if (setting("partial_rotary_factor", 1) != 1) config.refuse("partial_rotary_factor", "is not supported");
  Rope& rope = model.rope;
  rope.dimensions = model.head_size;
  rope.base = static_cast<float>(setting("rope_theta", rope.base));
  rope.original_context = scaling.integer("original_max_position_embeddings", model.context);
  check_dimensions(model, config.file());

  const std::string type = scaling.text("rope_type", scaling.text("type", "default"));
  if (type == "linear") {
    rope.frequency_scale = static_cast<float>(1 / scaling.number("factor"));
  } else if (type == "llama3") {
    rope.frequency_factors = llama3_factors(scaling, rope);
  } else if (type == "yarn") {
    read_yarn(scaling, model);
  } else if (type != "default" && type != "dynamic") {  // Dynamic scaling only begins past the context.
    scaling.refuse("rope_type", std::format("'{}' is not supported; linear, llama3 and yarn are", type));
  }
}

}  // namespace

void read_llama_config(const Config& config, Hyperparameters& model) {
  if (const std::string activation = config.text("hidden_act", "silu"); activation != "silu") {
    config.refuse("hidden_act", std::format("'{}' is not supported; silu is", activation));
  }
  model.layers = config.integer("num_hidden_layers");
  model.width = config.integer("hidden_size");
  model.heads = config.integer("num_attention_heads");
  model.kv_heads = config.integer("num_key_value_heads", model.heads);
  model.head_size = config.integer("head_dim", model.width / std::max(model.heads, 1));
  model.feed_forward = config.integer("intermediate_size");
  model.vocabulary = config.integer("vocab_size");
  model.context = config.integer("max_position_embeddings", 2048);
  model.norm_epsilon = static_cast<float>(config.number("rms_norm_eps", 1e-6));
  model.tied_head = config.flag("tie_word_embeddings", false);
  read_rope(config, model);
  // llama.cpp computes no sliding window for these families, so the context is cut to one window, within
  // which that makes no difference.
  const bool slides = config.flag("use_sliding_window", config.text("model_type", "") == "mistral");
  if (slides) model.context = std::min(model.context, config.integer("sliding_window", model.context));
}

Family llama_style(std::string_view name, const ModuleNames& more_layer_modules) {
  Family family{
      .name = name,
      .read_config = read_llama_config,
      .body_prefix = "model.",
      .layer_prefix = "layers.",
      .end_modules = {{"embed_tokens", "token_embd"}, {"norm", "output_norm"}, {"lm_head", "output"}},
      .layer_modules = {{"input_layernorm", "attn_norm"},
                        {"self_attn.q_proj", "attn_q"},
                        {"self_attn.k_proj", "attn_k"},
                        {"self_attn.v_proj", "attn_v"},
                        {"self_attn.o_proj", "attn_output"},
                        {"post_attention_layernorm", "ffn_norm"},
                        {"mlp.gate_proj", "ffn_gate"},
                        {"mlp.up_proj", "ffn_up"},
                        {"mlp.down_proj", "ffn_down"}},
  };
  family.layer_modules.insert(family.layer_modules.end(), more_layer_modules.begin(),
                              more_layer_modules.end());
  return family;
}

}  // namespace millrace::model
