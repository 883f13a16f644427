#pragma once

#include <vector>

#include "engine/backend.h"

namespace millrace::engine {

// A ggml graph and its working memory, kept for as long as batches have the same form.
class Graph {
 public:
  using Signature = std::vector<int>;  // Everything that the graph's tensors and their sizes depend on.

  Graph(const Backend& backend, std::size_t max_tensors);

  [[nodiscard]] bool is_built_for(const Signature& signature) const { return signature == signature_; }

  // Drops the graph; describe the next in the context returned.
  ggml_context* restart();
  // Throws InputError if the device lacks an operator, and Error if memory is short.
  void finish(ggml_tensor* output, Signature signature);
  ggml_tensor* compute();  // Returns the output.

 private:
  const Backend& backend_;
  std::size_t max_tensors_;
  ggml_context_ptr context_;
  ggml_gallocr_ptr allocator_;
  ggml_cgraph* graph_ = nullptr;
  ggml_tensor* output_ = nullptr;
  Signature signature_;
};

// A tensor that is set before every compute(), which may overwrite it.
ggml_tensor* make_input(ggml_context* context, ggml_type type, std::int64_t columns, std::int64_t rows = 1,
                        std::int64_t batches = 1);

}  // namespace millrace::engine
