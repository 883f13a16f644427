#pragma once

#include <optional>
#include <vector>

#include "llama/bands.h"
#include "llama/cell_lists.h"

namespace millrace::llama {

// The attention caches in a batch's context, if it is of a kind that has only plain ones.
std::vector<llama_kv_cache_context*> plain_caches(const llama_memory_context_i& context);

// Takes the last cell of each from its users, so that padding has a place for its keys and values.
void set_aside_spare_cells(llama_memory_i& cache);

// What a graph is built for. It can run any batch that it has room for.
struct BatchShape {
  int tokens = 0;
  int outputs = 0;
  std::vector<Bands> attention;  // For each of plain_caches(). Empty if llama.cpp's own attention is kept.

  [[nodiscard]] std::int64_t pairs() const;
};

// Where a batch's tokens sit in the bands of one cache.
struct Seating {
  Visibility visibility;
  std::vector<Lane> lanes;
  std::vector<Seat> seats;
};

// The part of a batch that one graph computes, once the cache has given it cells.
class Microbatch {
 public:
  // Without a `reach`, it stays as llama.cpp made it.
  Microbatch(llama_memory_context_i& context, CellLists& lists, std::optional<Reach> reach);

  [[nodiscard]] const BatchShape& tightest_shape() const { return tightest_; }
  // Seats and pads its tokens for that shape. False if there is no room, or far more than it needs.
  bool take_shape(const BatchShape& shape);
  // From now on, a small batch takes a shape even if that has several times the room that it needs.
  void loosen() { is_loose_ = true; }

  // Padding repeats the last token, and its results are dropped.
  [[nodiscard]] llama_ubatch& padded() { return padded_; }
  [[nodiscard]] const llama_memory_context_i& context() const { return context_; }
  // For each real token, its place among the rows that were divided.
  [[nodiscard]] const std::vector<std::int32_t>& rows() const { return real_.data->batch_idxs; }
  [[nodiscard]] const std::vector<Seating>& seatings() const { return seatings_; }

 private:
  [[nodiscard]] bool has_suitable_size(const BatchShape& shape) const;
  void pad(const BatchShape& shape);

  llama_memory_context_i& context_;
  std::vector<llama_kv_cache_context*> caches_;
  llama_ubatch real_;
  llama_ubatch padded_;
  int outputs_;
  bool is_loose_ = false;
  std::vector<Seating> seatings_;
  BatchShape tightest_;
};

}  // namespace millrace::llama
