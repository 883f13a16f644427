#pragma once

#include <optional>
#include <vector>

#include "llama/bands.h"
#include "llama/cell_lists.h"

namespace millrace::llama {

// The attention caches in a batch's context. Empty unless the context is of a kind whose attention caches are
// all plain.
std::vector<llama_kv_cache_context*> plain_caches(const llama_memory_context_i& context);

// Withholds the last cell of each plain cache from sequences, so that padding has a place for its keys and
// values.
void set_aside_spare_cells(llama_memory_i& cache);

// The sizes that a graph is built for. The graph can run any batch that fits within them.
struct BatchShape {
  int tokens = 0;
  int outputs = 0;
  std::vector<Bands> attention;  // For each of plain_caches(). Empty if llama.cpp's own attention is kept.

  [[nodiscard]] std::int64_t pairs() const;
};

// Where a batch's tokens sit in the bands of one cache.
struct LaneAssignment {
  Visibility visibility;
  std::vector<Lane> lanes;
  std::vector<LanePosition> lane_positions;
};

// The part of a batch that one graph computes, once the cache has given it cells.
class Microbatch {
 public:
  // Without a `reach`, the batch stays as llama.cpp made it, with no bands or padding.
  Microbatch(llama_memory_context_i& context, CellLists& lists, std::optional<Reach> reach);

  [[nodiscard]] const BatchShape& tightest_shape() const { return tightest_; }
  // Assigns the batch's lanes to the bands of `shape`, and pads its tokens. Returns false if the shape has no
  // room, or far more than the batch needs.
  bool take_shape(const BatchShape& shape);
  // From now on, a small batch takes a shape even if that has several times the room that it needs.
  void loosen() { is_loose_ = true; }

  // The batch with its padding, which repeats the last token and whose results are dropped.
  [[nodiscard]] llama_ubatch& padded() { return padded_; }
  [[nodiscard]] const llama_memory_context_i& context() const { return context_; }
  // For each real token, its index among the rows that were divided into microbatches.
  [[nodiscard]] const std::vector<std::int32_t>& rows() const { return real_.data->batch_idxs; }
  [[nodiscard]] const std::vector<LaneAssignment>& lane_assignments() const { return lane_assignments_; }

 private:
  [[nodiscard]] bool has_suitable_size(const BatchShape& shape) const;
  void pad(const BatchShape& shape);

  llama_memory_context_i& context_;
  std::vector<llama_kv_cache_context*> caches_;
  llama_ubatch real_;
  llama_ubatch padded_;
  int outputs_;
  bool is_loose_ = false;
  std::vector<LaneAssignment> lane_assignments_;
  BatchShape tightest_;
};

}  // namespace millrace::llama
