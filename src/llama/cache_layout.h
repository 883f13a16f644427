#pragma once

#include <vector>

#include "base/segment.h"
#include "llama-kv-cache.h"
#include "llama/graph_traits.h"

class llama_dsv4_comp_state;
class llama_memory_hybrid_idx;
class llama_memory_recurrent;

namespace millrace::llama {

// The rows that a segment has in one of a cache's tensors, in order of position.
struct Strip {
  ggml_tensor* tensor = nullptr;
  int layer = 0;
  std::size_t offset = 0;  // Where row 0 begins in the tensor.
  std::size_t row_bytes = 0;
  std::vector<std::uint32_t> rows;
  // If not 0, the tensor is transposed, and has this many rows for each value.
  std::size_t transposed_rows = 0;
  std::optional<Split>
      split;              // How a group divides each row, in any unit. Empty if each member has all of it.
  bool is_state = false;  // The row is a recurrent layer's main state.

  [[nodiscard]] std::size_t bytes() const { return rows.size() * row_bytes; }
};

// Says where a segment lies in any of llama.cpp's kinds of cache.
class CacheLayout {
 public:
  // Both must outlive the layout.
  CacheLayout(llama_memory_i& cache, const GraphTraits& traits);

  // The strips for the layers. Their order and sizes depend only on the model and the segment. The slot must
  // hold the segment, and for a checkpoint of a model that needs snapshots, end with it.
  [[nodiscard]] std::vector<Strip> strips(int slot, const Segment& segment, LayerRange layers) const;
  // Call this after writing to a slot's strips, so that llama.cpp works out again what it derives from them.
  void note_written(int slot) const;

 private:
  // A cache with one row for every `ratio` tokens, and the state of its unfinished row.
  struct Compressed {
    const llama_kv_cache* rows;
    const llama_dsv4_comp_state* state;
  };

  void find_parts(llama_memory_i* cache);
  void add_cells(const llama_kv_cache& cache, int slot, int begin, int end, std::vector<Strip>& strips) const;
  void add_states(int slot, std::vector<Strip>& strips) const;

  const GraphTraits& traits_;
  std::vector<const llama_kv_cache*> cell_caches_;
  std::vector<Compressed> compressed_;
  const llama_memory_recurrent* recurrent_ = nullptr;
  llama_memory_hybrid_idx* indexed_ = nullptr;
};

}  // namespace millrace::llama
