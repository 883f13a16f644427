#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "model/types.h"

namespace millrace::model {

using Dims = std::array<std::int64_t, 4>;  // In ggml's order: the row length first. Unused ones are 1.

struct Tensor {
  std::string name;  // The tensor's name in llama.cpp.
  int type = 0;      // A ggml_type.
  Dims dims{1, 1, 1, 1};
  std::size_t file = 0;      // An index into ModelFile::files().
  std::uint64_t offset = 0;  // From the start of that file; a multiple of 32 unless the file says otherwise.
  std::uint64_t bytes = 0;

  [[nodiscard]] std::int64_t values() const { return dims[0] * dims[1] * dims[2] * dims[3]; }
};

// The tensor's rows must fill whole blocks of `type`.
Tensor make_tensor(std::string name, int type, const Dims& dims);

std::string describe(const Dims& dims);  // "768 x 2304"

}  // namespace millrace::model
