#pragma once

#include <string_view>
#include <utility>
#include <vector>

namespace millrace::model {

struct Hyperparameters;
class Config;

// Hugging Face module names to GGUF's, both without ".weight" or ".bias".
using ModuleNames = std::vector<std::pair<std::string_view, std::string_view>>;

// How to import one kind of safetensors checkpoint. Each file families/NAME.cpp defines `Family
// NAME_family()`; the build finds it.
struct Family {
  std::string_view name;  // GGUF's general.architecture.
  // The values of config.json's "architectures" that name this family.
  std::vector<std::string_view> architectures;
  // The values of "model_type" that name this family, for a config.json without "architectures".
  std::vector<std::string_view> model_types;

  // Fills in the dimensions. Throws InputError for settings that llama.cpp would compute wrongly.
  void (*read_config)(const Config& config, Hyperparameters& model) = nullptr;
  std::string_view epsilon_key = "attention.layer_norm_rms_epsilon";
  bool rotates = true;      // Whether the family uses RoPE, and not learned positions.
  bool has_biases = false;  // Whether every matrix and norm has a bias.

  std::string_view body_prefix;   // An optional prefix of a module's name, such as "model.".
  std::string_view layer_prefix;  // The text before a layer's number, such as "layers.".
  ModuleNames end_modules;
  ModuleNames layer_modules;
  bool transposed_layers = false;  // The checkpoint stores a layer's matrices as [input, output].
  // Whether RoPE pairs neighbouring dimensions in this family's GGUFs, where checkpoints pair the halves of a
  // head.
  bool interleaves_rope = false;
};

const std::vector<Family>& families();

const Family& family_named(std::string_view name);

// These throw InputError, saying how to name a GGUF instead.
const Family& family_of(const Config& config);
void require_unquantized(const Config& config);

}  // namespace millrace::model
