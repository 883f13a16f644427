#pragma once

#include <cstdint>
#include <span>

#include "llama/gpu_executor.h"

namespace millrace::llama {

// The most that one graph computes. Together they bound its working memory.
struct RunLimits {
  int tokens = 0;
  int outputs = 0;
  int sequences = kMaxStageSequences;
  std::int64_t mask_values = 0;  // For attention in bands; 0 for any number.

  // How many of the leading rows are within them. At least one is.
  [[nodiscard]] std::size_t count_within(std::span<const Row> rows, const GraphSetup& setup) const;
};

// For a runner that reserves nothing.
RunLimits usual_limits(const Anatomy& anatomy);
// The most tokens that reserve_working_memory() may allow.
int most_gpu_tokens(const Anatomy& anatomy);

// Finds the largest runs whose working memory is within Settings::working_bytes, and reserves that, so that
// no batch can find the GPU short of it. Throws Error if it has no room even for small runs.
RunLimits reserve_working_memory(const GraphSetup& setup, llama_memory_i& cache, GpuExecutor& executor);

}  // namespace millrace::llama
