#pragma once

#include "engine/cpu/kernels.h"
#include "llama/graph_rewriter.h"

namespace millrace::engine::cpu {

// Puts one set of kernels in place of the operators of llama.cpp's graph that they can do.
class KernelRewriter final : public llama::GraphRewriter {
 public:
  explicit KernelRewriter(const Kernels& kernels) : kernels_(kernels) {}

  [[nodiscard]] std::size_t packed_bytes(const ggml_tensor& matrix) const override;
  void pack(ggml_tensor& matrix, std::int64_t first_row, std::span<const char> rows) const override;
  [[nodiscard]] int delta_band(int size) const override;
  [[nodiscard]] std::shared_ptr<void> rewrite(ggml_context* arena, std::vector<ggml_tensor*>& nodes,
                                              const llama::Visibilities& visibilities) const override;
  [[nodiscard]] llama::HostMatmuls rewrite_matmuls(ggml_context* arena, std::vector<ggml_tensor*>& nodes,
                                                   int threads) const override;

 private:
  const Kernels& kernels_;
};

}  // namespace millrace::engine::cpu
