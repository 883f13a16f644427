#include "llama/codebooks.h"

#define GGML_COMMON_IMPL_CPP
#include "ggml-common.h"

namespace millrace::llama {

Codebook codebook_of(ggml_type type) {
  const auto of = [](const auto& grid) {
    return Codebook{{reinterpret_cast<const std::uint8_t*>(grid), sizeof grid}, sizeof grid[0]};
  };
  if (type == GGML_TYPE_IQ2_XXS) return of(iq2xxs_grid);
  if (type == GGML_TYPE_IQ2_XS) return of(iq2xs_grid);
  if (type == GGML_TYPE_IQ2_S) return of(iq2s_grid);
  if (type == GGML_TYPE_IQ3_XXS) return of(iq3xxs_grid);
  return type == GGML_TYPE_IQ3_S ? of(iq3s_grid) : Codebook{};
}

}  // namespace millrace::llama
