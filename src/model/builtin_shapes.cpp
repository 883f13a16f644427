#include <algorithm>

#include "base/text.h"
#include "model/shape.h"
#include "model/tensors.h"

namespace millrace::model {
namespace {

struct Builtin {
  std::string_view name, family;
  int layers, width, heads, kv_heads, head_size, feed_forward, vocabulary, context;
  bool tied_head = false;
  int experts = 0, active_experts = 0, expert_feed_forward = 0;
};

// The dimensions that each model's makers publish.
constexpr Builtin kBuiltins[] = {
    {"gpt2", "gpt2", 12, 768, 12, 12, 64, 3072, 50257, 1024, true},
    {"llama1-30b", "llama", 60, 6656, 52, 52, 128, 17920, 32000, 2048},
    {"llama2-7b", "llama", 32, 4096, 32, 32, 128, 11008, 32000, 4096},
    {"llama2-13b", "llama", 40, 5120, 40, 40, 128, 13824, 32000, 4096},
    {"llama2-70b", "llama", 80, 8192, 64, 8, 128, 28672, 32000, 4096},
    {"llama3.1-8b", "llama", 32, 4096, 32, 8, 128, 14336, 128256, 131072},
    {"llama3.1-70b", "llama", 80, 8192, 64, 8, 128, 28672, 128256, 131072},
    {"llama3.1-405b", "llama", 126, 16384, 128, 8, 128, 53248, 128256, 131072},
    {"mistral-7b", "llama", 32, 4096, 32, 8, 128, 14336, 32768, 32768},
    {"qwen2.5-72b", "qwen2", 80, 8192, 64, 8, 128, 29568, 152064, 32768},
    {"qwen3-8b", "qwen3", 36, 4096, 32, 8, 128, 12288, 151936, 40960},
    {"qwen3-32b", "qwen3", 64, 5120, 64, 8, 128, 25600, 151936, 40960},
    {"qwen3-30b-a3b", "qwen3moe", 48, 2048, 32, 4, 128, 6144, 151936, 40960, false, 128, 8, 768},
    {"qwen3-235b-a22b", "qwen3moe", 94, 4096, 64, 4, 128, 12288, 151936, 40960, false, 128, 8, 1536},
    {"smollm2-135m", "llama", 30, 576, 9, 3, 64, 1536, 49152, 8192, true},
};

}  // namespace

std::optional<Shape> builtin_shape(std::string_view name, Quantization quantization) {
  std::string wanted = lower(trim(name));
  std::ranges::replace(wanted, '_', '-');
  const Builtin* found = std::ranges::find(kBuiltins, wanted, &Builtin::name);
  if (found == std::end(kBuiltins)) return std::nullopt;
  Shape shape{.name = wanted,
              .family = &family_named(found->family, wanted),
              .layers = found->layers,
              .width = found->width,
              .heads = found->heads,
              .kv_heads = found->kv_heads,
              .head_size = found->head_size,
              .feed_forward = found->feed_forward,
              .experts = found->experts,
              .active_experts = found->active_experts,
              .expert_feed_forward = found->expert_feed_forward,
              .vocabulary = found->vocabulary,
              .context = found->context,
              .norm_epsilon = 1e-5F,
              .rope = {.dimensions = found->head_size, .original_context = found->context},
              .tied_head = found->tied_head};
  measure_weights(shape, plan_tensors(shape, quantization));
  return shape;
}

std::vector<std::string> builtin_shape_names() {
  std::vector<std::string> names;
  for (const Builtin& builtin : kBuiltins) names.emplace_back(builtin.name);
  return names;
}

}  // namespace millrace::model
