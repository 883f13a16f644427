#include "engine/stand_in.h"

#include <algorithm>
#include <map>

#include "base/random.h"
#include "model/hyperparameters.h"

namespace millrace::engine {
namespace {

constexpr int kNoiseValues = 256 * 67;  // Whole blocks of any type, and out of step with any row.
constexpr int kLeastSize = 64;

std::vector<char> noise(ggml_type type) {
  std::vector<char> bytes(ggml_row_size(type, kNoiseValues));
  if (type != GGML_TYPE_F32 && ggml_get_type_traits(type)->to_float == nullptr) return bytes;  // Indices.
  Random random(1);
  std::vector<float> values(kNoiseValues);
  for (float& value : values) value = static_cast<float>(random.uniform() - 0.5) / 16;
  const std::vector<float> importance(kNoiseValues, 1);
  ggml_quantize_chunk(type, values.data(), bytes.data(), 0, 1, kNoiseValues,
                      ggml_quantize_requires_imatrix(type) ? importance.data() : nullptr);
  return bytes;
}

const model::Tensor* find(const model::Shape& shape, const std::string& name) {
  const auto found = std::ranges::lower_bound(shape.tensors, name, {}, &model::Tensor::name);
  return found != shape.tensors.end() && found->name == name ? &*found : nullptr;
}

}  // namespace

llama::ReadWeight random_weights(const model::Shape& shape) {
  return [&shape, by_type = std::map<int, std::vector<char>>()](const std::string& name, std::uint64_t offset,
                                                                std::span<char> out) mutable {
    const int type = find(shape, name)->type;
    std::vector<char>& bytes = by_type[type];
    if (bytes.empty()) bytes = noise(static_cast<ggml_type>(type));
    for (std::size_t from = offset % bytes.size(); !out.empty(); from = 0) {
      const std::size_t count = std::min(out.size(), bytes.size() - from);
      std::copy_n(&bytes[from], count, out.data());
      out = out.subspan(count);
    }
  };
}

const model::Tensor& head_matrix(const model::Shape& shape) {
  const model::Tensor* own = find(shape, "output.weight");
  return own != nullptr ? *own : *find(shape, "token_embd.weight");
}

model::Shape head_stand_in(const model::Shape& real, int vocabulary) {
  const model::Tensor& head = head_matrix(real);
  const int width = static_cast<int>(head.dims[0]);
  const model::Metadata keys = model::gguf_keys({.name = "stand-in",
                                                 .family = &model::family_named("llama"),
                                                 .layers = 1,
                                                 .width = width,
                                                 .heads = 1,
                                                 .kv_heads = 1,
                                                 .head_size = kLeastSize,
                                                 .feed_forward = kLeastSize,
                                                 .vocabulary = vocabulary,
                                                 .context = 256,
                                                 .norm_epsilon = 1e-5F,
                                                 .rope = model::Rope{.dimensions = kLeastSize}},
                                                real.keys.file());
  std::vector<model::Tensor> tensors;
  const auto add = [&](std::initializer_list<std::string> modules, int type, std::int64_t columns,
                       std::int64_t rows) {
    for (const std::string& module : modules)
      tensors.push_back(model::make_tensor(module + ".weight", type, {columns, rows, 1, 1}));
  };
  add({"token_embd", "output"}, head.type, width, vocabulary);
  add({"output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"}, model::kF32, width, 1);
  add({"blk.0.attn_q", "blk.0.attn_k", "blk.0.attn_v", "blk.0.ffn_gate", "blk.0.ffn_up"}, head.type, width,
      kLeastSize);
  add({"blk.0.attn_output", "blk.0.ffn_down"}, model::kQ8_0, kLeastSize, width);
  return model::examine_again(keys, tensors, vocabulary);
}

}  // namespace millrace::engine
