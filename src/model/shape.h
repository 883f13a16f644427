#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/types.h"
#include "llama/graph_traits.h"
#include "model/metadata.h"
#include "model/tensors.h"

namespace millrace::model {

// Weights that are no layer's own, such as the embedding. A stage needs them if it holds any of their users.
struct SharedWeights {
  std::string name;
  std::vector<int> users;  // The layers that use these weights, in ascending order.
  std::uint64_t bytes = 0;

  [[nodiscard]] bool is_needed_by(LayerRange range) const;
};

// What is sent to a worker as one small GGUF file.
struct Part {
  enum class Kind { kMetadata, kShared, kLayer };
  Kind kind = Kind::kMetadata;
  int index = 0;  // An index into Shape::shared, or the layer's number.

  auto operator<=>(const Part&) const = default;
};

// All that is known of a model without its weights and its tokenizer.
struct Shape {
  std::string name;
  int layers = 0;
  int vocabulary = 0;
  int context = 0;          // The most tokens that are computed correctly.
  std::string weight_type;  // The ggml type that most of the layers are in: "q8_0", "q4_K".
  std::vector<std::uint64_t> layer_bytes;
  std::vector<SharedWeights> shared;

  Metadata keys;
  std::vector<Tensor> tensors;  // In order of name.
  llama::Outline outline;       // The keys and tensors, in the form that llama.cpp takes.
  llama::GraphTraits traits;

  // The metadata, the shared weights and the layers that a worker holding `range` loads.
  [[nodiscard]] std::vector<Part> parts(LayerRange range) const;
  [[nodiscard]] std::optional<Part> part_of(const std::string& tensor) const;  // Empty if nothing loads it.
  [[nodiscard]] std::string name_of(Part part) const;                          // "embedding", "layer 3"

  [[nodiscard]] std::uint64_t weight_bytes(LayerRange range) const;
  [[nodiscard]] std::uint64_t weight_bytes() const { return weight_bytes({0, layers}); }
};

// Has llama.cpp build the model's graph, first in a child process, since it aborts on some bad files. Throws
// InputError, naming the keys' file, if it cannot run the model.
Shape examine(const Metadata& keys, std::vector<Tensor> tensors, int vocabulary);
// Examines a model without the child process. Use this only for a model that has been through examine().
Shape examine_again(const Metadata& keys, std::vector<Tensor> tensors, int vocabulary);

// Makes a model's outline, which is equal for any two copies of the model, however their files are split and
// ordered.
llama::Outline outline_of(const Metadata& keys, std::vector<Tensor> tensors, int vocabulary);

// Every tensor that a model with these keys may have. Throws InputError.
std::map<std::string, Dims> possible_tensors(const Metadata& keys, int vocabulary);

// The shape with its matrices stored as `quantization`, except those whose exact values matter most.
Shape quantized(Shape shape, Quantization quantization);

// Well-known models, such as "llama2-70b", for planning without any download. Letter case is ignored. Without
// a quantization they are F16, except for what their makers publish in MXFP4.
std::optional<Shape> builtin_shape(std::string_view name, std::optional<Quantization> quantization = {});
std::vector<std::string> builtin_shape_names();

}  // namespace millrace::model
