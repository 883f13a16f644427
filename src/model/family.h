#pragma once

#include <string_view>
#include <utility>
#include <vector>

namespace millrace::model {

struct Shape;
class Config;

enum class Norm { kRms, kLayer };

enum class Positions {
  kRopeAdjacent,  // Rotates neighbouring values: GGML_ROPE_TYPE_NORMAL.
  kRopeHalves,    // Rotates value i with value i + n/2: GGML_ROPE_TYPE_NEOX.
  kLearned,       // Adds a row of position_embd.weight to the token's embedding.
};

enum class Activation {
  kGatedSilu,  // down(silu(gate(x)) * up(x))
  kGelu,       // down(gelu(up(x))), with the tanh approximation.
};

// All that sets a family's forward pass apart. Biases, Q and K norms, a fused QKV matrix and experts follow
// from which tensors a layer has (see tensors.h).
struct Traits {
  Norm norm = Norm::kRms;
  Positions positions = Positions::kRopeHalves;
  Activation activation = Activation::kGatedSilu;
};

// Hugging Face module names to GGUF's, both without ".weight" or ".bias".
using ModuleNames = std::vector<std::pair<std::string_view, std::string_view>>;

// Each file families/NAME.cpp defines `Family NAME_family()`; the build finds it.
struct Family {
  std::string_view name;                        // GGUF's general.architecture.
  std::vector<std::string_view> architectures;  // config.json's "architectures"...
  std::vector<std::string_view> model_types;    // ...or, without those, its "model_type".
  Traits traits;

  // Fills in the dimensions. Throws InputError for settings that the engine would compute wrongly.
  void (*read_config)(const Config& config, Shape& shape) = nullptr;
  // What every layer must have besides the tensors that the traits imply.
  std::vector<std::string_view> required_tensors;

  std::string_view body_prefix;   // Optional before a module's name: "model."
  std::string_view layer_prefix;  // Before the layer's number: "layers."
  ModuleNames end_modules;
  ModuleNames layer_modules;
  bool transposed_layers = false;  // The checkpoint stores a layer's matrices as [input, output].
};

const std::vector<Family>& families();

// Both throw InputError, naming the file and the families that there are.
const Family& family_named(std::string_view name, std::string_view file);
const Family& family_of(const Config& config);

}  // namespace millrace::model
