#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <variant>
#include <vector>

#include "base/files.h"
#include "model/metadata.h"
#include "model/shape.h"

namespace millrace::import {

// Fills `out` with whole rows of a tensor, from the value with the given index on. Many threads call it.
using ValueSource = std::function<void(std::int64_t first_value, std::span<float> out)>;

// Fills `out` with a tensor's bytes from `offset` on, for a tensor that is copied as it is stored.
using ByteSource = std::function<void(std::uint64_t offset, std::span<char> out)>;

// A model that is ready to be written: nothing of its weights has been read yet.
struct Conversion {
  model::Metadata metadata;
  std::vector<model::Tensor> tensors;
  std::vector<std::variant<ValueSource, ByteSource>> sources;  // One for each tensor.
};

// Streams the tensors through a few megabytes of memory a thread. The file appears whole or not at all.
void write_gguf(Conversion conversion, model::Quantization quantization, const fs::path& path);

}  // namespace millrace::import
