#pragma once

#include "llama-memory.h"
#include "llama/runner.h"

// Both leave out the layers of other stages, and make one copy to or from the device for all tensors together.
namespace millrace::llama {

Snapshot take_snapshot(const llama_memory_i& cache, int slot);
void restore_snapshot(llama_memory_i& cache, int slot, const Snapshot& snapshot);

}  // namespace millrace::llama
