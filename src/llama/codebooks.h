#pragma once

#include <ggml.h>

#include <cstdint>
#include <span>

namespace millrace::llama {

// The runs of magnitudes that an IQ2 or IQ3 type's codes stand for. Other types have none.
struct Codebook {
  std::span<const std::uint8_t> magnitudes;
  std::size_t entry_size = 1;
};

Codebook codebook_of(ggml_type type);

}  // namespace millrace::llama
