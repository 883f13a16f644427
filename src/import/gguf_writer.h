#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "model/metadata.h"
#include "model/tensors.h"

namespace millrace::import {

// Fills `out` with whole rows of a tensor, from the value with the given index on. Many threads call it.
using ValueSource = std::function<void(std::int64_t first_value, std::span<float> out)>;

// A model that is ready to be written: nothing of its weights has been read yet.
struct Conversion {
  model::Shape shape;
  model::Metadata metadata;
  std::vector<model::Tensor> tensors;
  std::vector<ValueSource> sources;  // One for each tensor.
};

// Streams the tensors through a few megabytes of memory a thread. The file appears whole or not at all.
void write_gguf(Conversion conversion, model::Quantization quantization, const fs::path& path);

}  // namespace millrace::import
