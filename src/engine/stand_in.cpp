#include "engine/stand_in.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>

#include "base/random.h"
#include "model/hyperparameters.h"

namespace millrace::engine {
namespace {

constexpr int kPieceValues = 256;  // A multiple of every type's block size.
constexpr int kPieces = 61;
constexpr int kLeastSize = 64;
constexpr float kMatrixRange = 1.0F / 16;
// An embedding that outweighs what the layers add makes different tokens choose different experts.
constexpr float kEmbeddingRange = 16;

std::vector<char> noise(ggml_type type, float range) {
  constexpr int kValues = kPieces * kPieceValues;
  std::vector<char> bytes(ggml_row_size(type, kValues));
  // An integer tensor holds indices, which stay 0.
  if (type != GGML_TYPE_F32 && ggml_get_type_traits(type)->to_float == nullptr) return bytes;
  Random random(1);
  std::vector<float> values(kValues);
  for (float& value : values) value = static_cast<float>(random.uniform() - 0.5) * range;
  const std::vector<float> importance(kValues, 1);
  ggml_quantize_chunk(type, values.data(), bytes.data(), 0, 1, kValues,
                      ggml_quantize_requires_imatrix(type) ? importance.data() : nullptr);
  return bytes;
}

// A weight value that acts as a trained one: norms pass their input on, a recurrent state decays, and a
// router favours some experts.
float trained_value(const model::Tensor& tensor, std::uint64_t seed, std::uint64_t index) {
  if (tensor.name.ends_with("norm.weight")) return 1;
  if (tensor.name.ends_with(".ssm_a")) return -0.1F;
  const auto uniform = [&](std::uint64_t key) {
    return static_cast<float>(Random(seed + key).uniform() - 0.5);
  };
  const float favour =
      tensor.name.ends_with("ffn_gate_inp.weight") ? 1.2F * uniform(~(index / tensor.dims[0])) : 0;
  return uniform(index) * kMatrixRange * std::exp(favour);
}

const model::Tensor* find(const model::Shape& shape, const std::string& name) {
  const auto found = std::ranges::lower_bound(shape.tensors, name, {}, &model::Tensor::name);
  return found != shape.tensors.end() && found->name == name ? &*found : nullptr;
}

}  // namespace

llama::ReadWeight random_weights(const model::Shape& shape) {
  return [&shape, pools = std::map<std::pair<int, bool>, std::vector<char>>()](
             const std::string& name, std::uint64_t offset, std::span<char> out) mutable {
    const model::Tensor& tensor = *find(shape, name);
    const std::uint64_t seed = mix(&tensor - shape.tensors.data() + 1);
    if (tensor.type == model::kF32 && (tensor.dims[1] == 1 || name.ends_with("ffn_gate_inp.weight"))) {
      for (std::size_t at = 0; at < out.size(); at += sizeof(float)) {
        const float value = trained_value(tensor, seed, (offset + at) / sizeof value);
        std::memcpy(&out[at], &value, sizeof value);
      }
      return;
    }
    const bool embedding = name == "token_embd.weight";
    std::vector<char>& pool = pools[{tensor.type, embedding}];
    if (pool.empty())
      pool = noise(static_cast<ggml_type>(tensor.type), embedding ? kEmbeddingRange : kMatrixRange);
    const std::size_t piece_bytes = pool.size() / kPieces;
    for (std::uint64_t piece = offset / piece_bytes, from = offset % piece_bytes; !out.empty();
         ++piece, from = 0) {
      const std::size_t count = std::min(out.size(), piece_bytes - from);
      std::copy_n(&pool[mix(seed + piece) % kPieces * piece_bytes + from], count, out.data());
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
