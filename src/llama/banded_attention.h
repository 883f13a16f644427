#pragma once

#include <span>
#include <vector>

#include "llama/masks.h"
#include "llama/microbatch.h"

namespace millrace::llama {

// How `gpu` can attend in bands in a graph like this one, if it can. `lists_cells` says that its attention
// takes lists of cells.
std::optional<Reach> reach_for(const llm_graph_result& graph, bool lists_cells);

// Puts one attention node for each band in place of each of llama.cpp's, over one cache.
class BandedAttention {
 public:
  // How many tensors it may add for each node that it replaces.
  static int added_tensors(const Bands& bands);

  BandedAttention(ggml_context* arena, Bands bands, int batch_tokens, Reach reach);

  void replace(ggml_tensor* node);
  // Once the graph has memory.
  void set_inputs(const Seating& seating) const;

 private:
  struct Inputs {
    ggml_tensor* mask = nullptr;
    ggml_tensor* cells = nullptr;  // Null for a band that reads its keys in place.
    int first_row = 0;             // Of its queries, among those of all bands.
  };

  ggml_tensor* attend(const ggml_tensor& node, ggml_tensor* queries, const Band& band,
                      const Inputs& inputs) const;
  ggml_tensor* concatenated(std::span<ggml_tensor* const> parts) const;
  void fill_lane(std::size_t band, int place, std::span<const Visibility::Token> tokens) const;

  ggml_context* arena_;
  Bands bands_;
  Reach reach_;
  std::vector<Inputs> inputs_;
  ggml_tensor* tokens_of_rows_ = nullptr;  // Both are null if the bands are in order.
  ggml_tensor* rows_of_tokens_ = nullptr;
};

}  // namespace millrace::llama
