#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "model/input_file.h"

namespace millrace::import {

// A tensor in a safetensors file, whose bytes are known to be there.
struct StoredTensor {
  std::shared_ptr<const model::InputFile> file;
  std::string name;
  std::string type;                // As the file names it: "BF16".
  std::vector<std::int64_t> dims;  // The row length last.
  std::uint64_t offset = 0;

  [[nodiscard]] bool holds_floats() const;  // F32, F16 or BF16: the types that read() takes.
  void read(std::int64_t first_value, std::span<float> out) const;
};

// Throws InputError for a truncated or corrupt file.
std::vector<StoredTensor> read_safetensors(const fs::path& path);

inline constexpr const char* kShardIndex = "model.safetensors.index.json";

// The files that a shard index lists.
std::vector<std::string> shard_names(const fs::path& index);

// The files that hold the weights of the checkpoint in `folder`. Throws InputError if there are none.
std::vector<fs::path> weight_files(const fs::path& folder);

}  // namespace millrace::import
