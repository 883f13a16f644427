#include "model/shape_metadata.h"

#include <algorithm>
#include <format>

namespace millrace::model {
namespace {

constexpr int kPartVersion = 1;

const char* epsilon_key(const Family& family) {
  return family.traits.norm == Norm::kRms ? "attention.layer_norm_rms_epsilon"
                                          : "attention.layer_norm_epsilon";
}

Rope read_rope(const Metadata& metadata, const std::string& prefix, const Shape& shape) {
  Rope rope;
  rope.dimensions = metadata.integer(prefix + "dimension_count", shape.head_size);
  rope.base = metadata.number(prefix + "freq_base", rope.base);
  rope.original_context = metadata.integer(prefix + "scaling.original_context_length", shape.context);
  rope.attention_factor = metadata.number(prefix + "scaling.attn_factor", 1);
  const std::string type = metadata.text(prefix + "scaling.type", "linear");
  if (type != "none" && type != "linear" && type != "yarn") {
    metadata.refuse(prefix + "scaling.type", std::format("'{}' is not supported; linear and yarn are", type));
  }
  const float factor =
      metadata.number(prefix + "scaling.factor", metadata.number(prefix + "scale_linear", 0));
  if (type != "none" && factor != 0) rope.frequency_scale = 1 / factor;
  if (type == "yarn") {
    rope.extrapolation = 1;
    rope.beta_fast = metadata.number(prefix + "scaling.yarn_beta_fast", rope.beta_fast);
    rope.beta_slow = metadata.number(prefix + "scaling.yarn_beta_slow", rope.beta_slow);
  }
  return rope;
}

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

// Settings that would change the forward pass in ways that the engine does not follow.
void refuse_other_settings(const Metadata& metadata, const std::string& prefix, const Shape& shape) {
  for (const char* key :
       {"attention.max_alibi_bias", "attention.clamp_kqv", "attention.scale", "expert_shared_count",
        "attn_logit_softcapping", "final_logit_softcapping", "rope.scaling.yarn_log_multiplier"}) {
    if (metadata.number(prefix + key, 0) != 0)
      metadata.refuse(prefix + key, "is set, which is not supported");
  }
  if (!metadata.flag(prefix + "attention.causal", true)) {
    metadata.refuse(prefix + "attention.causal", "is false: this model does not generate text");
  }
  if (metadata.integer(prefix + "attention.value_length", shape.head_size) != shape.head_size) {
    metadata.refuse(prefix + "attention.value_length",
                    "differs from the keys' length, which is not supported");
  }
}

}  // namespace

Shape read_shape(const Metadata& metadata) {
  const Family& family = family_named(metadata.text("general.architecture"), metadata.file());
  const std::string prefix = std::format("{}.", family.name);
  Shape shape{.name = metadata.text("general.name", family.name), .family = &family};
  shape.layers = metadata.integer(prefix + "block_count");
  shape.width = metadata.integer(prefix + "embedding_length");
  shape.heads = metadata.integer(prefix + "attention.head_count");
  shape.kv_heads = metadata.integer(prefix + "attention.head_count_kv", shape.heads);
  shape.head_size = metadata.integer(prefix + "attention.key_length", shape.width / std::max(shape.heads, 1));
  shape.feed_forward = metadata.integer(prefix + "feed_forward_length");
  shape.context = metadata.integer(prefix + "context_length");
  shape.norm_epsilon = metadata.number(prefix + epsilon_key(family));
  shape.experts = metadata.integer(prefix + "expert_count", 0);
  if (shape.experts > 0) {
    shape.active_experts = metadata.integer(prefix + "expert_used_count");
    shape.expert_feed_forward = metadata.integer(prefix + "expert_feed_forward_length", shape.feed_forward);
    shape.normalize_experts = metadata.flag(prefix + "expert_weights_norm", true);
  }
  if (family.traits.positions != Positions::kLearned)
    shape.rope = read_rope(metadata, prefix + "rope.", shape);
  // Within its first window, sliding attention is plain attention.
  const int window = metadata.integer(prefix + "attention.sliding_window", 0);
  if (window > 0) shape.context = std::min(shape.context, window);
  refuse_other_settings(metadata, prefix, shape);
  return shape;
}

void write_shape(const Shape& shape, Metadata& metadata) {
  const std::string prefix = std::format("{}.", shape.family->name);
  metadata.set_text("general.architecture", shape.family->name);
  metadata.set_text("general.name", shape.name);
  metadata.set_integer(prefix + "block_count", shape.layers);
  metadata.set_integer(prefix + "embedding_length", shape.width);
  metadata.set_integer(prefix + "attention.head_count", shape.heads);
  metadata.set_integer(prefix + "attention.head_count_kv", shape.kv_heads);
  metadata.set_integer(prefix + "attention.key_length", shape.head_size);
  metadata.set_integer(prefix + "attention.value_length", shape.head_size);
  metadata.set_integer(prefix + "feed_forward_length", shape.feed_forward);
  metadata.set_integer(prefix + "context_length", shape.context);
  metadata.set_integer(prefix + "vocab_size", shape.vocabulary);
  metadata.set_number(prefix + epsilon_key(*shape.family), shape.norm_epsilon);
  if (shape.experts > 0) {
    metadata.set_integer(prefix + "expert_count", shape.experts);
    metadata.set_integer(prefix + "expert_used_count", shape.active_experts);
    metadata.set_integer(prefix + "expert_feed_forward_length", shape.expert_feed_forward);
    metadata.set_flag(prefix + "expert_weights_norm", shape.normalize_experts);
  }
  if (shape.family->traits.positions != Positions::kLearned)
    write_rope(shape.rope, prefix + "rope.", metadata);
}

Metadata metadata_part(const Metadata& whole, const Shape& shape) {
  const std::string prefix = std::format("{}.", shape.family->name);
  Metadata part;
  for (const auto& [key, value] : whole.values()) {
    if (key == "general.architecture" || key == "general.name" || key.starts_with(prefix))
      part.set(key, value);
  }
  std::vector<std::uint64_t> sizes = shape.layer_bytes;
  sizes.insert(sizes.end(), {shape.embedding_bytes, shape.head_bytes});
  part.set_integer("millrace.part.version", kPartVersion);
  part.set_sizes("millrace.part.bytes", sizes);
  part.set_integer("millrace.part.vocabulary", shape.vocabulary);
  part.set_flag("millrace.part.tied_head", shape.tied_head);
  part.set_text("millrace.part.weight_type", shape.weight_type);
  part.set_numbers("millrace.part.rope_factors", shape.rope.frequency_factors);
  return part;
}

Shape read_metadata_part(const Metadata& part) {
  if (part.integer("millrace.part.version") != kPartVersion) {
    part.refuse("millrace.part.version", "is unknown; run the same version of Millrace on every machine");
  }
  Shape shape = read_shape(part);
  shape.vocabulary = part.integer("millrace.part.vocabulary");
  shape.tied_head = part.flag("millrace.part.tied_head", false);
  shape.weight_type = part.text("millrace.part.weight_type");
  shape.rope.frequency_factors = part.numbers("millrace.part.rope_factors");
  check_dimensions(shape, part.file());
  shape.layer_bytes = part.sizes("millrace.part.bytes");
  if (std::ssize(shape.layer_bytes) != shape.layers + 2)
    part.refuse("millrace.part.bytes", "does not match the layers");
  shape.embedding_bytes = shape.layer_bytes[shape.layers];
  shape.head_bytes = shape.layer_bytes.back();
  shape.layer_bytes.resize(shape.layers);
  return shape;
}

}  // namespace millrace::model
