#pragma once

#include <span>
#include <vector>

#include "llama/masks.h"
#include "llama/microbatch.h"

namespace millrace::llama {

// How a GPU would reach the keys if it attended in bands in a graph like this one. Empty if bands cannot be
// used. `lists_cells` says that the GPU's attention kernel takes lists of cells.
std::optional<Reach> reach_for(const llm_graph_result& graph, bool lists_cells);

// Puts one attention node for each band in place of each of llama.cpp's, over one cache.
class BandedAttention {
 public:
  // The most tensors that replace() adds for each node.
  static int added_tensors(const Bands& bands);

  BandedAttention(ggml_context* arena, Bands bands, int batch_tokens, Reach reach);

  void replace(ggml_tensor* node);
  // Fills the masks and lists of cells for a batch. Call this once the graph has memory.
  void set_inputs(const LaneAssignment& lane_assignment) const;

 private:
  struct Inputs {
    ggml_tensor* mask = nullptr;
    ggml_tensor* cells = nullptr;  // Null for a band that reads its keys in place.
    int first_row = 0;             // The row of the band's first query, among the queries of all bands.
  };

  ggml_tensor* attend(const ggml_tensor& node, ggml_tensor* queries, const Band& band,
                      const Inputs& inputs) const;
  ggml_tensor* concatenated(std::span<ggml_tensor* const> parts) const;
  void fill_lane(std::size_t band, int place, std::span<const Visibility::Token> tokens) const;

  ggml_context* arena_;
  Bands bands_;
  Reach reach_;
  std::vector<Inputs> inputs_;
  // This and rows_of_tokens_ map between the bands' rows and the batch's tokens. Both are null if the bands
  // are in order.
  ggml_tensor* tokens_of_rows_ = nullptr;
  ggml_tensor* rows_of_tokens_ = nullptr;
};

}  // namespace millrace::llama
