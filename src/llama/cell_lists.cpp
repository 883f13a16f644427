#include "llama/cell_lists.h"

#include <algorithm>

#include "base/error.h"

namespace millrace::llama {

int first_visible(const llama_kv_cache& cache, int position) {
  const auto window = static_cast<int>(cache.n_swa);
  if (cache.swa_type == LLAMA_SWA_TYPE_STANDARD) return std::max(0, position + 1 - window);
  return cache.swa_type == LLAMA_SWA_TYPE_CHUNKED ? position / window * window : 0;
}

// Extends the list to cover the positions from `begin` to the last that the cache holds for the slot.
void CellLists::List::cover(const llama_kv_cache& cache, int slot, int begin) {
  // The list starts again if it begins too late, or once most of it lies behind a window.
  if (begin < first || begin - first > end() - begin) {
    cells.clear();
    first = begin;
  }
  const auto& held = cache.get_cells(0).seq_pos_get(slot);
  for (auto cell = held.lower_bound({end(), 0}); cell != held.end() && cell->first == end(); ++cell)
    cells.push_back(static_cast<std::int32_t>(cell->second));
}

Visibility CellLists::visible(const llama_kv_cache& cache, const llama_ubatch& batch) {
  std::vector<List>& lists = lists_[&cache];
  lists.resize(cache.get_n_seq_max());
  std::vector<bool> is_covered(batch.n_seqs_unq);
  Visibility visibility;
  visibility.tokens.reserve(batch.n_tokens);
  for (std::uint32_t i = 0; i < batch.n_tokens; ++i) {
    const llama_seq_id slot = batch.seq_id[i][0];
    const int begin = first_visible(cache, batch.pos[i]);
    List& list = lists[slot];
    if (!is_covered[batch.seq_idx[slot]]) list.cover(cache, slot, begin);
    is_covered[batch.seq_idx[slot]] = true;
    if (batch.pos[i] >= list.end()) throw Error("the cache has lost position {} of a sequence", list.end());
    visibility.tokens.push_back({list.cells.data(), list.first, begin, batch.pos[i] + 1});
  }
  return visibility;
}

void CellLists::forget(int slot, int position) {
  for (auto& [cache, lists] : lists_) {
    List& list = lists[slot];
    list.cells.resize(std::clamp(position, list.first, list.end()) - list.first);
  }
}

}  // namespace millrace::llama
