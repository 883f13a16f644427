#pragma once

#include <ggml.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <format>

#include "base/random.h"
#include "engine/engine.h"
#include "model/gguf.h"
#include "model/hyperparameters.h"

namespace millrace::engine::testing {

enum class Kind { kLlama, kQwen, kMixture, kGpt2 };

inline model::Hyperparameters small_model(Kind kind, int width, int head_size) {
  constexpr const char* kFamilies[] = {"llama", "qwen2", "qwen3moe", "gpt2"};
  const bool gpt2 = kind == Kind::kGpt2;
  // llama.cpp's Qwen 2 and GPT-2 take the heads to fill the width.
  const int heads = gpt2 || kind == Kind::kQwen ? width / head_size : 8;
  return {.name = "random",
          .family = &model::family_named(kFamilies[static_cast<int>(kind)]),
          .layers = 3,
          .width = width,
          .heads = heads,
          .kv_heads = gpt2                  ? heads
                      : kind == Kind::kQwen ? 1
                                            : 2,
          .head_size = head_size,
          .feed_forward = width,
          .experts = kind == Kind::kMixture ? 4 : 0,
          .active_experts = 2,
          .expert_feed_forward = width,
          .vocabulary = 211,
          .context = 1024,
          .norm_epsilon = 1e-5F,
          .rope = {.dimensions = head_size,
                   .original_context = 64,
                   .frequency_scale = kind == Kind::kQwen ? 0.25F : 1,
                   .extrapolation = kind == Kind::kQwen ? 1.0F : 0},
          .tied_head = kind != Kind::kQwen};
}

// A small model with weights of the size that training leaves. Its file is open, and has no name any more.
inline model::ModelFile random_model(Kind kind, ggml_type type, int width = 128, int head_size = 32,
                                     int context = 1024) {
  model::Hyperparameters parameters = small_model(kind, width, head_size);
  parameters.context = context;
  std::vector<model::Tensor> tensors = shape_of(parameters, model::Quantization::kF16).tensors;
  if (kind == Kind::kLlama)
    tensors.push_back(model::make_tensor("rope_freqs.weight", model::kF32, {head_size / 2, 1, 1, 1}));
  if (kind == Kind::kQwen)
    tensors.push_back(model::make_tensor("blk.1.attn_q.bias", model::kF32, {width, 1, 1, 1}));
  for (model::Tensor& tensor : tensors) {
    if (tensor.type == model::kF16) tensor = model::make_tensor(tensor.name, type, tensor.dims);
  }
  std::string bytes = encode_gguf_header(gguf_keys(parameters, "random"), tensors);
  Random random(7);
  for (const model::Tensor& tensor : tensors) {
    const bool vector = tensor.dims[1] == 1;
    const bool wide = tensor.name == "token_embd.weight" || tensor.name.ends_with("gate_inp.weight");
    const double mean = vector && tensor.name.ends_with("weight") ? 1 : 0;
    const double deviation = vector ? 0.2 : wide ? 1 : 1 / std::sqrt(tensor.dims[0]);
    std::vector<float> values(tensor.values());
    for (float& value : values) value = mean + (random.uniform() - 0.5) * std::sqrt(12) * deviation;
    bytes.resize(tensor.offset + model::padded(tensor.bytes));
    ggml_quantize_chunk(static_cast<ggml_type>(tensor.type), values.data(), &bytes[tensor.offset], 0,
                        tensor.values() / tensor.dims[0], tensor.dims[0], nullptr);
  }
  const fs::path path = fs::temp_directory_path() / std::format("millrace-random-{}.gguf", getpid());
  write_file(path, bytes);
  model::ModelFile file(path);
  fs::remove(path);
  return file;
}

inline std::vector<Token> random_tokens(int count, std::uint64_t seed, int vocabulary = 211) {
  Random random(seed);
  std::vector<Token> tokens(count);
  for (Token& token : tokens) token = static_cast<Token>(random.below(vocabulary));
  return tokens;
}

inline BatchEntry entry_of(SequenceId sequence, std::span<const Token> all, int begin, int end) {
  return {sequence, begin, end - begin, 0, all.subspan(begin, end - begin), {}, end - begin};
}

// Each entry's logit rows, end to end.
inline std::vector<std::vector<float>> logits_of(Engine& engine, const std::vector<BatchEntry>& batch) {
  std::vector<std::vector<float>> all(batch.size());
  engine.run(batch, [&](std::size_t entry, int /*row*/, const Logits& sent) {
    const std::span<float> logits = sent.whole();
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
