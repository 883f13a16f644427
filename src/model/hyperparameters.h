#pragma once

#include <map>
#include <string>
#include <vector>

#include "model/config.h"
#include "model/family.h"
#include "model/shape.h"

// Models of the families whose config.json we read, on their way to llama.cpp's keys and tensors.
namespace millrace::model {

// The arguments of ggml_rope_ext.
struct Rope {
  int dimensions = 0;  // 0 with learned positions.
  int original_context = 0;
  float base = 10000;
  float frequency_scale = 1;  // Below 1 for linear and YaRN scaling.
  float extrapolation = 0;    // ext_factor: 1 for YaRN.
  float attention_factor = 1;
  float beta_fast = 32;
  float beta_slow = 1;
  std::vector<float> frequency_factors;  // Llama 3's scaling: dimensions / 2 divisors. Usually empty.
};

struct Hyperparameters {
  std::string name;
  const Family* family = nullptr;

  int layers = 0;
  int width = 0;
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  int feed_forward = 0;
  int experts = 0;
  int active_experts = 0;
  int expert_feed_forward = 0;
  bool normalize_experts = true;  // The chosen experts' softmax weights are scaled to add up to 1.
  int vocabulary = 0;
  int context = 0;  // The most tokens that are computed correctly: a sliding window cuts it down.
  float norm_epsilon = 0;
  Rope rope;
  bool tied_head = false;  // The head multiplies by the token embedding.
};

// Throws InputError for an unknown family or an unsupported setting.
Hyperparameters read_hyperparameters(const fs::path& config_json);

// Throws InputError, naming `source`, if the dimensions contradict each other or are out of all proportion.
void check_dimensions(const Hyperparameters& model, std::string_view source);

// The GGUF keys that describe the model. `source` is the file name that messages about them give.
Metadata gguf_keys(const Hyperparameters& model, std::string source);

// The shape that importing the model would give, without optional biases.
Shape shape_of(const Hyperparameters& model, Quantization quantization);

}  // namespace millrace::model
