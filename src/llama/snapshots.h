#pragma once

#include <ggml-cpp.h>

#include "llama-memory.h"
#include "llama/runner.h"

// Snapshots leave out the layers of other stages, and each is one copy for all of its tensors together.
namespace millrace::llama {

// The bytes of one kind of cache, summed over the layers that a runner holds.
double cache_bytes(const GraphTraits& traits, const Settings& settings, CacheSize Layer::* kind);

// Room on a GPU for one snapshot of each slot.
class SnapshotRooms {
 public:
  // Throws Error if the GPU is short of memory.
  SnapshotRooms(ggml_backend_dev_t gpu, const GraphTraits& traits, const Settings& settings);

  [[nodiscard]] ggml_tensor* room_for(int slot) const { return rooms_[slot]; }

 private:
  ggml_context_ptr arena_;
  ggml_backend_buffer_ptr buffer_;
  std::vector<ggml_tensor*> rooms_;
};

// The tensors' bytes go to `room`, if that is given and they fit.
void take_snapshot(const llama_memory_i& cache, int slot, Snapshot& into, ggml_tensor* room = nullptr);
void restore_snapshot(llama_memory_i& cache, int slot, const Snapshot& snapshot);

}  // namespace millrace::llama
