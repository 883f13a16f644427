#include "model/shape.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/error.h"
#include "base/text.h"
#include "model/config.h"
#include "model/tensors.h"

namespace millrace::model {
namespace {

constexpr std::array<std::string_view, 4> kQuantizationNames{"f32", "f16", "q8_0", "q4_0"};

std::uint64_t parameters_with(const Shape& shape, std::uint64_t experts) {
  const std::uint64_t matrices = shape.family->traits.activation == Activation::kGatedSilu ? 3 : 2;
  const std::uint64_t attention = 2ULL * (shape.heads + shape.kv_heads) * shape.head_size;
  const std::uint64_t hidden = shape.experts > 0 ? experts * shape.expert_feed_forward : shape.feed_forward;
  return shape.width * (attention + matrices * hidden + shape.experts);
}

}  // namespace

Quantization parse_quantization(std::string_view text) {
  const auto* found = std::ranges::find(kQuantizationNames, lower(trim(text)));
  if (found == kQuantizationNames.end()) {
    throw InputError("unknown quantization '{}'; choose f32, f16, q8_0 or q4_0", printable(text));
  }
  return static_cast<Quantization>(found - kQuantizationNames.begin());
}

std::string_view name_of(Quantization quantization) {
  return kQuantizationNames[static_cast<int>(quantization)];
}

std::uint64_t Shape::weight_bytes(LayerRange range) const {
  if (range.empty()) return 0;
  std::uint64_t bytes = 0;
  for (const Part& part : parts_for(*this, range)) {
    if (part.kind == Part::Kind::kEmbedding) bytes += embedding_bytes;
    if (part.kind == Part::Kind::kLayer) bytes += layer_bytes.at(part.layer);
    if (part.kind == Part::Kind::kHead) bytes += head_bytes;
  }
  return bytes;
}

std::uint64_t Shape::layer_parameters() const { return parameters_with(*this, experts); }
std::uint64_t Shape::active_layer_parameters() const { return parameters_with(*this, active_experts); }
std::uint64_t Shape::head_parameters() const { return 1ULL * width * vocabulary; }
std::uint64_t Shape::active_parameters() const {
  return layers * active_layer_parameters() + head_parameters();
}
std::uint64_t Shape::kv_bytes_per_token_layer() const { return 2ULL * kv_heads * head_size * 2; }

void check_dimensions(const Shape& shape, std::string_view source) {
  // The upper limits are far past any model's, and keep every size within 64 bits.
  const auto within = [&](std::string_view what, double value, double least, double most) {
    if (value >= least && value <= most) return;
    throw InputError("{}: {} is {}, but must be from {} to {}", source, what, value, least, most);
  };
  within("the number of layers", shape.layers, 1, 1024);
  within("the width", shape.width, 1, 1 << 17);
  within("the number of heads", shape.heads, 1, 1024);
  within("the number of KV heads", shape.kv_heads, 1, shape.heads);
  within("the head size", shape.head_size, 1, 1024);
  within("the feed-forward size", shape.feed_forward, shape.experts > 0 ? 0 : 1, 1 << 20);
  within("the number of experts", shape.experts, 0, 1024);
  within("the vocabulary size", shape.vocabulary, 1, 1 << 22);
  within("the context length", shape.context, 1, 1 << 30);
  within("the norm epsilon", shape.norm_epsilon, 0, 1);
  if (shape.heads % shape.kv_heads != 0) {
    throw InputError("{}: {} heads cannot share {} KV heads evenly", source, shape.heads, shape.kv_heads);
  }
  if (shape.experts > 0) {
    within("the number of active experts", shape.active_experts, 1, shape.experts);
    within("the experts' feed-forward size", shape.expert_feed_forward, 1, 1 << 20);
  }
  if (shape.family->traits.positions == Positions::kLearned) return;

  const Rope& rope = shape.rope;
  within("the number of RoPE dimensions", rope.dimensions, 2, shape.head_size);
  if (rope.dimensions % 2 != 0 || shape.head_size % 2 != 0) {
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

Shape shape_from_config(const fs::path& config_json, Quantization quantization) {
  const Config config(config_json);
  Shape shape{.name = fs::absolute(config_json).lexically_normal().parent_path().filename(),
              .family = &family_of(config)};
  shape.family->read_config(config, shape);
  check_dimensions(shape, config.file());
  measure_weights(shape, plan_tensors(shape, quantization));
  return shape;
}

}  // namespace millrace::model
