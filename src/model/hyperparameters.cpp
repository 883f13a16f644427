#include "model/hyperparameters.h"

#include <algorithm>
#include <format>

#include "base/error.h"

namespace millrace::model {
namespace {

void write_rope(const Rope& rope, const std::string& prefix, Metadata& metadata) {
  metadata.set_integer(prefix + "dimension_count", rope.dimensions);
  metadata.set_number(prefix + "freq_base", rope.base);
  if (rope.frequency_scale == 1 && rope.extrapolation == 0) return;
  metadata.set_text(prefix + "scaling.type", rope.extrapolation == 0 ? "linear" : "yarn");
  metadata.set_number(prefix + "scaling.factor", 1 / rope.frequency_scale);
  if (rope.extrapolation == 0) return;
  metadata.set_integer(prefix + "scaling.original_context_length", rope.original_context);
  metadata.set_number(prefix + "scaling.attn_factor", rope.attention_factor);
  metadata.set_number(prefix + "scaling.yarn_beta_fast", rope.beta_fast);
  metadata.set_number(prefix + "scaling.yarn_beta_slow", rope.beta_slow);
}

bool is_usual(const Hyperparameters& model, const std::string& tensor) {
  const Family& family = *model.family;
  const auto is_its_weight = [&](const auto& names) {
    return tensor == std::format("{}.weight", names.second) ||
           tensor.ends_with(std::format(".{}.weight", names.second));
  };
  if (tensor == "output.weight") return !model.tied_head;
  return family.has_biases || std::ranges::any_of(family.end_modules, is_its_weight) ||
         std::ranges::any_of(family.layer_modules, is_its_weight);
}

}  // namespace

Hyperparameters read_hyperparameters(const fs::path& config_json) {
  const Config config(config_json);
  Hyperparameters model{.name = fs::absolute(config_json).lexically_normal().parent_path().filename(),
                        .family = &family_of(config)};
  model.family->read_config(config, model);
  check_dimensions(model, config.file());
  return model;
}

void check_dimensions(const Hyperparameters& model, std::string_view source) {
  // The upper limits are far past any model's, and keep every size within 64 bits.
  const auto within = [&](std::string_view what, double value, double least, double most) {
    if (value >= least && value <= most) return;
    throw InputError("{}: {} is {}, but must be from {} to {}", source, what, value, least, most);
  };
  within("the number of layers", model.layers, 1, 1024);
  within("the width", model.width, 1, 1 << 17);
  within("the number of heads", model.heads, 1, 1024);
  within("the number of KV heads", model.kv_heads, 1, model.heads);
  within("the head size", model.head_size, 1, 1024);
  within("the feed-forward size", model.feed_forward, model.experts > 0 ? 0 : 1, 1 << 20);
  within("the number of experts", model.experts, 0, 1024);
  within("the vocabulary size", model.vocabulary, 1, 1 << 22);
  within("the context length", model.context, 1, 1 << 30);
  within("the norm epsilon", model.norm_epsilon, 0, 1);
  if (model.heads % model.kv_heads != 0) {
    throw InputError("{}: {} heads cannot share {} KV heads evenly", source, model.heads, model.kv_heads);
  }
  if (model.experts > 0) {
    within("the number of active experts", model.active_experts, 1, model.experts);
    within("the experts' feed-forward size", model.expert_feed_forward, 1, 1 << 20);
  }
  if (!model.family->rotates) return;

  const Rope& rope = model.rope;
  within("the number of RoPE dimensions", rope.dimensions, 2, model.head_size);
  if (rope.dimensions % 2 != 0 || model.head_size % 2 != 0) {
    throw InputError("{}: RoPE needs an even head size and an even number of dimensions", source);
  }
  within("the RoPE base", rope.base, 2, 1e15);
  within("RoPE's original context length", rope.original_context, 1, 1 << 30);
  for (const float value : {rope.frequency_scale, rope.attention_factor, rope.beta_fast, rope.beta_slow}) {
    within("a RoPE scaling setting", value, 1e-6, 1e6);
  }
  for (const float factor : rope.frequency_factors) within("a RoPE frequency factor", factor, 1e-6, 1e6);
  if (!rope.frequency_factors.empty() && std::ssize(rope.frequency_factors) != rope.dimensions / 2) {
    throw InputError("{}: there are {} RoPE frequency factors for {} dimensions", source,
                     rope.frequency_factors.size(), rope.dimensions);
  }
}

Metadata gguf_keys(const Hyperparameters& model, std::string source) {
  Metadata metadata(std::move(source));
  const std::string prefix = std::format("{}.", model.family->name);
  metadata.set_text("general.architecture", model.family->name);
  metadata.set_text("general.name", model.name);
  metadata.set_integer(prefix + "block_count", model.layers);
  metadata.set_integer(prefix + "embedding_length", model.width);
  metadata.set_integer(prefix + "attention.head_count", model.heads);
  metadata.set_integer(prefix + "attention.head_count_kv", model.kv_heads);
  metadata.set_integer(prefix + "attention.key_length", model.head_size);
  metadata.set_integer(prefix + "attention.value_length", model.head_size);
  metadata.set_integer(prefix + "feed_forward_length", model.feed_forward);
  metadata.set_integer(prefix + "context_length", model.context);
  metadata.set_integer(prefix + "vocab_size", model.vocabulary);
  metadata.set_number(prefix + std::string(model.family->epsilon_key), model.norm_epsilon);
  if (model.experts > 0) {
    metadata.set_integer(prefix + "expert_count", model.experts);
    metadata.set_integer(prefix + "expert_used_count", model.active_experts);
    metadata.set_integer(prefix + "expert_feed_forward_length", model.expert_feed_forward);
    metadata.set_flag(prefix + "expert_weights_norm", model.normalize_experts);
  }
  if (model.family->rotates) write_rope(model.rope, prefix + "rope.", metadata);
  return metadata;
}

Shape shape_of(const Hyperparameters& model, Quantization quantization) {
  const Metadata keys = gguf_keys(model, model.name);
  std::vector<Tensor> tensors;
  for (const auto& [name, dims] : possible_tensors(keys, model.vocabulary)) {
    if (is_usual(model, name)) tensors.push_back(make_tensor(name, kF32, dims));
  }
  return quantized(examine(keys, std::move(tensors), model.vocabulary), quantization);
}

}  // namespace millrace::model
