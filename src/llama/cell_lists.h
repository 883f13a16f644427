#pragma once

#include <map>
#include <vector>

#include "llama-kv-cache.h"
#include "llama/graph_rewriter.h"

namespace millrace::llama {

// The earliest position that a token at `position` attends to.
int first_visible(const llama_kv_cache& cache, int position);

// Each sequence's cells, in order of position. llama.cpp keeps them in trees, and walking those for every
// batch would take longer than a GPU's whole step. These lists only grow by the cells that are new.
class CellLists {
 public:
  // Lists the cells that each of the batch's tokens attends to. The cache must already hold the batch's
  // cells. The result is valid until the next call for that cache.
  Visibility visible(const llama_kv_cache& cache, const llama_ubatch& batch);
  // Call it whenever a slot's cells from `position` on are removed or moved.
  void forget(int slot, int position = 0);

 private:
  struct List {
    std::vector<std::int32_t> cells;
    int first = 0;  // The position of the token in cells[0].

    [[nodiscard]] int end() const { return first + static_cast<int>(cells.size()); }
    void cover(const llama_kv_cache& cache, int slot, int begin);
  };

  std::map<const llama_kv_cache*, std::vector<List>> lists_;  // For each cache, a list for each slot.
};

}  // namespace millrace::llama
