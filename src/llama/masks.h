#pragma once

#include <array>
#include <vector>

#include "llama-graph.h"
#include "llama/cell_lists.h"

namespace millrace::llama {

// A graph's plain attention masks. A mask has a value for every token and every cell of any sequence in the
// batch, so with many streams it costs far more than the lists that can stand for it.
class Masks {
 public:
  explicit Masks(const llm_graph_result& graph);

  [[nodiscard]] const Visibilities& visibilities() const { return visibilities_; }
  // The tensors of each mask, or nulls. llama.cpp leaves them alone if none of them has memory.
  using Inputs = std::array<ggml_tensor*, 3>;
  [[nodiscard]] std::vector<Inputs> optional_inputs() const;

  // The cache that `mask` is for, or null if it is not one of these masks.
  [[nodiscard]] const llama_kv_cache* cache_of(const ggml_tensor* mask) const;

  // Fills the visibilities. The cache must already hold the batch's cells.
  void list_cells(const llama_ubatch& batch, CellLists& lists);

 private:
  struct Mask {
    llm_attn_mask tensors;
    const llama_kv_cache* cache;
    // The mask's rows for only the tokens that have logits, if the graph has such a tensor.
    ggml_tensor* for_outputs = nullptr;
  };

  void add(const llm_attn_mask& mask, const llama_kv_cache_context* cache);
  void add_for_outputs(const ggml_tensor& attention);

  std::vector<Mask> masks_;
  Visibilities visibilities_;
};

}  // namespace millrace::llama
