#include <nlohmann/json.hpp>

#include <algorithm>
#include <regex>

#include "base/json.h"
#include "base/text.h"
#include "model/hyperparameters.h"

namespace millrace::embedded {
// Newer architectures, by llama.cpp's keys. An entry that is `like` another gives only what differs.
// `without` matches the optional tensors that the model lacks, and `mxfp4` those that are published in that
// type.
extern const std::string_view kBuiltinShapes;
}  // namespace millrace::embedded

namespace millrace::model {
namespace {

struct Builtin {
  std::string_view name, family;
  int layers, width, heads, kv_heads, head_size, feed_forward, vocabulary, context;
  bool tied_head = false;
  int experts = 0, active_experts = 0, expert_feed_forward = 0;
  float rope_base = 10000;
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
    {"mistral-7b", "llama", 32, 4096, 32, 8, 128, 14336, 32768, 32768, false, 0, 0, 0, 1e6},
    {"qwen2.5-7b", "qwen2", 28, 3584, 28, 4, 128, 18944, 152064, 32768},
    {"qwen2.5-72b", "qwen2", 80, 8192, 64, 8, 128, 29568, 152064, 32768},
    {"qwen3-8b", "qwen3", 36, 4096, 32, 8, 128, 12288, 151936, 40960},
    {"qwen3-32b", "qwen3", 64, 5120, 64, 8, 128, 25600, 151936, 40960},
    {"qwen3-30b-a3b", "qwen3moe", 48, 2048, 32, 4, 128, 6144, 151936, 40960, false, 128, 8, 768},
    {"qwen3-235b-a22b", "qwen3moe", 94, 4096, 64, 4, 128, 12288, 151936, 40960, false, 128, 8, 1536},
    {"smollm2-135m", "llama", 30, 576, 9, 3, 64, 1536, 49152, 8192, true},
};

Hyperparameters hyperparameters_of(const Builtin& model) {
  return {.name = std::string(model.name),
          .family = &family_named(model.family),
          .layers = model.layers,
          .width = model.width,
          .heads = model.heads,
          .kv_heads = model.kv_heads,
          .head_size = model.head_size,
          .feed_forward = model.feed_forward,
          .experts = model.experts,
          .active_experts = model.active_experts,
          .expert_feed_forward = model.expert_feed_forward,
          .vocabulary = model.vocabulary,
          .context = model.context,
          .norm_epsilon = 1e-5F,
          .rope = {.dimensions = model.head_size, .original_context = model.context, .base = model.rope_base},
          .tied_head = model.tied_head};
}

const Json& listed_models() {
  static const Json kModels = Json::parse(embedded::kBuiltinShapes);
  return kModels;
}

void set_key(Metadata& keys, const std::string& key, const Json& value) {
  if (value.is_boolean()) return keys.set_flag(key, value);
  if (value.is_string()) return keys.set_text(key, value.get<std::string>());
  if (value.is_number_float()) return keys.set_number(key, value);
  if (value.is_number()) return keys.set_integer(key, value);
  if (value.contains("u64")) return keys.set_sizes(key, value["u64"]);
  if (value.contains("zeros"))
    return keys.set_integers(key, std::vector<std::int32_t>(value["zeros"].get<int>()));
  if (value.is_array())
    return value[0].is_number_float() ? keys.set_numbers(key, value) : keys.set_integers(key, value);
  Value signed_value{.type = ValueType::kI32};
  append_number(signed_value.bytes, value.at("i32").get<std::int32_t>());
  keys.set(key, signed_value);
}

Shape listed_shape(const std::string& name, std::optional<Quantization> quantization) {
  Json model = listed_models()[listed_models()[name].value("like", name)];
  model.merge_patch(listed_models()[name]);
  const std::string architecture = model["architecture"];
  Metadata keys(name);
  keys.set_text("general.architecture", architecture);
  keys.set_text("general.name", name);
  for (const auto& [key, value] : model["keys"].items()) set_key(keys, architecture + '.' + key, value);

  std::string optional = R"(\.(input_|k_|v_)?scale$|^rope_f)";
  for (const std::string pattern : model.value("without", Json::array())) optional += '|' + pattern;
  const std::regex absent(optional);
  std::vector<Tensor> tensors;
  for (const auto& [tensor, dims] : possible_tensors(keys, model["vocabulary"])) {
    if (std::regex_search(tensor, absent)) continue;
    tensors.push_back(make_tensor(tensor, tensor.find("tid2eid") != std::string::npos ? kI32 : kF32, dims));
  }
  Shape shape =
      quantized(examine_again(keys, tensors, model["vocabulary"]), quantization.value_or(Quantization::kF16));
  if (quantization || !model.contains("mxfp4")) return shape;
  const std::regex small(model["mxfp4"].get<std::string>());
  for (Tensor& tensor : shape.tensors) {
    if (std::regex_search(tensor.name, small)) tensor = make_tensor(tensor.name, kMxfp4, tensor.dims);
  }
  return examine_again(keys, shape.tensors, shape.vocabulary);
}

}  // namespace

std::optional<Shape> builtin_shape(std::string_view name, std::optional<Quantization> quantization) {
  std::string wanted = lower(trim(name));
  std::ranges::replace(wanted, '_', '-');
  if (listed_models().contains(wanted)) return listed_shape(wanted, quantization);
  const Builtin* found = std::ranges::find(kBuiltins, wanted, &Builtin::name);
  if (found == std::end(kBuiltins)) return std::nullopt;
  return shape_of(hyperparameters_of(*found), quantization.value_or(Quantization::kF16));
}

std::vector<std::string> builtin_shape_names() {
  std::vector<std::string> names;
  for (const Builtin& builtin : kBuiltins) names.emplace_back(builtin.name);
  for (const auto& model : listed_models().items()) names.push_back(model.key());
  return names;
}

}  // namespace millrace::model
