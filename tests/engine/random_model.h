#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <format>
#include <map>

#include "base/random.h"
#include "engine/weights.h"

namespace millrace::engine::testing {

// The traits that set the families' graphs apart.
enum class Kind { kLlama, kQwen, kMixture, kGpt2 };

// A small model held in memory, with weights of the size that training leaves.
class RandomModel {
 public:
  RandomModel(Kind kind, ggml_type type, int width = 128, int head_size = 32) : type_(type) {
    const bool gpt2 = kind == Kind::kGpt2;
    if (gpt2) family_.traits = {model::Norm::kLayer, model::Positions::kLearned, model::Activation::kGelu};
    if (kind == Kind::kLlama) family_.traits.positions = model::Positions::kRopeAdjacent;
    const int heads = gpt2 ? width / head_size : 8;
    shape = {.family = &family_,
             .layers = 3,
             .width = width,
             .heads = heads,
             .kv_heads = gpt2 ? heads : 2,
             .head_size = head_size,
             .feed_forward = width,
             .vocabulary = 211,
             .context = 1024,
             .norm_epsilon = 1e-5F,
             .rope = {.dimensions = head_size, .original_context = 64},
             .tied_head = kind != Kind::kQwen,
             .weight_type = ggml_type_name(type)};
    if (kind == Kind::kLlama) shape.rope.frequency_factors.assign(head_size / 2, 2);
    if (kind == Kind::kQwen) {
      shape.rope.frequency_scale = 0.25F;
      shape.rope.extrapolation = 1;
    }
    if (kind == Kind::kMixture) {
      shape.experts = 4;
      shape.active_experts = 2;
      shape.expert_feed_forward = width;
    }
    add("token_embd.weight", type, {width, shape.vocabulary, 1, 1}, 0, 1);
    if (gpt2) add("position_embd.weight", GGML_TYPE_F32, {width, shape.context, 1, 1}, 0, 0.3);
    for (int layer = 0; layer < shape.layers; ++layer) add_layer(kind, std::format("blk.{}.", layer));
    add_norm("output_norm", width, gpt2);
    if (!shape.tied_head) add_matrix("output", width, shape.vocabulary, false);
  }
  RandomModel(const RandomModel&) = delete;
  RandomModel& operator=(const RandomModel&) = delete;

  [[nodiscard]] WeightSource source() const {
    return {
        shape,
        [this](const std::string& name) { return tensors_.contains(name) ? &tensors_.at(name) : nullptr; },
        [this](const model::Tensor& tensor, std::uint64_t offset, std::span<char> out) {
          std::memcpy(out.data(), &bytes_[tensor.offset + offset], out.size());
        }};
  }

  model::Shape shape;

 private:
  void add_layer(Kind kind, const std::string& prefix) {
    const bool gpt2 = kind == Kind::kGpt2;
    const int width = shape.width;
    const int queries = shape.heads * shape.head_size;
    add_norm(prefix + "attn_norm", width, gpt2);
    add_norm(prefix + "ffn_norm", width, gpt2);
    if (gpt2) {
      add_matrix(prefix + "attn_qkv", width, 3 * queries, true);
    } else {
      add_matrix(prefix + "attn_q", width, queries, kind == Kind::kQwen);
      add_matrix(prefix + "attn_k", width, shape.kv_heads * shape.head_size, false);
      add_matrix(prefix + "attn_v", width, shape.kv_heads * shape.head_size, kind == Kind::kQwen);
    }
    add_matrix(prefix + "attn_output", queries, width, gpt2);
    if (kind == Kind::kMixture) {
      add_norm(prefix + "attn_q_norm", shape.head_size, false);
      add_norm(prefix + "attn_k_norm", shape.head_size, false);
      add(prefix + "ffn_gate_inp.weight", GGML_TYPE_F32, {width, shape.experts, 1, 1}, 0, 1);
      for (const char* module : {"ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"}) {
        add_matrix(prefix + module, width, width, false, shape.experts);
      }
      return;
    }
    if (!gpt2) add_matrix(prefix + "ffn_gate", width, width, false);
    add_matrix(prefix + "ffn_up", width, width, gpt2);
    add_matrix(prefix + "ffn_down", width, width, gpt2);
  }

  void add_norm(const std::string& module, int size, bool biased) {
    add(module + ".weight", GGML_TYPE_F32, {size, 1, 1, 1}, 1, 0.2);
    if (biased) add(module + ".bias", GGML_TYPE_F32, {size, 1, 1, 1}, 0, 0.2);
  }

  void add_matrix(const std::string& module, int columns, int rows, bool biased, int copies = 1) {
    add(module + ".weight", type_, {columns, rows, copies, 1}, 0, 1 / std::sqrt(columns));
    if (biased) add(module + ".bias", GGML_TYPE_F32, {rows, 1, 1, 1}, 0, 0.2);
  }

  void add(const std::string& name, ggml_type type, model::Dims dims, double mean, double deviation) {
    const std::int64_t rows = dims[1] * dims[2];
    std::vector<float> values(dims[0] * rows);
    for (float& value : values) value = mean + (random_.uniform() - 0.5) * std::sqrt(12) * deviation;
    const model::Tensor& tensor =
        tensors_[name] = {name, type, dims, 0, bytes_.size(), ggml_row_size(type, dims[0]) * rows};
    bytes_.resize(bytes_.size() + (tensor.bytes + 31) / 32 * 32);
    ggml_quantize_chunk(type, values.data(), &bytes_[tensor.offset], 0, rows, dims[0], nullptr);
  }

  ggml_type type_;
  model::Family family_;
  Random random_{7};
  std::map<std::string, model::Tensor> tensors_;
  std::vector<char> bytes_;
};

inline std::vector<Token> random_tokens(int count, std::uint64_t seed, int vocabulary = 211) {
  Random random(seed);
  std::vector<Token> tokens(count);
  for (Token& token : tokens) token = static_cast<Token>(random.below(vocabulary));
  return tokens;
}

inline Entry entry_of(SequenceId sequence, std::span<const Token> all, int begin, int end) {
  return {sequence, begin, end - begin, 0, all.subspan(begin, end - begin), {}, end - begin};
}

// Each entry's logit rows, end to end.
inline std::vector<std::vector<float>> logits_of(Engine& engine, const std::vector<Entry>& batch) {
  std::vector<std::vector<float>> all(batch.size());
  engine.run(batch, [&](std::size_t entry, int /*row*/, std::span<float> logits) {
    all[entry].insert(all[entry].end(), logits.begin(), logits.end());
  });
  return all;
}

// The root mean square of the difference, as a share of the expected values' own. NaN if anything is.
inline double error_of(std::span<const float> actual, std::span<const float> expected) {
  if (actual.size() != expected.size()) return NAN;
  double difference = 0;
  double size = 0;
  for (std::size_t i = 0; i < actual.size(); ++i) {
    difference += (actual[i] - expected[i]) * (actual[i] - expected[i]);
    size += expected[i] * expected[i];
  }
  return std::sqrt(difference / size);
}

}  // namespace millrace::engine::testing
