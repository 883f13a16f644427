#pragma once

#include <cstdint>
#include <span>

#include "llama/gpu_executor.h"

namespace millrace::llama {

// Limits on what one graph computes, which together bound its working memory.
struct RunLimits {
  int tokens = 0;
  int outputs = 0;
  int sequences = kMaxStageSequences;
  std::int64_t mask_values = 0;  // The most mask values for attention in bands, or 0 for no limit.

  // How many of the leading rows are within these limits. The result is at least 1.
  [[nodiscard]] std::size_t count_within(std::span<const Row> rows, const GraphSetup& setup) const;
};

// The limits for a runner that reserves no working memory.
RunLimits usual_limits(const GraphTraits& traits);
// The most tokens that reserve_working_memory() may allow.
int most_gpu_tokens(const GraphTraits& traits);

// Finds the largest runs whose working memory is within Settings::working_bytes, and reserves that, so that
// no batch can find the GPU short of it. Throws Error if it has no room even for small runs.
RunLimits reserve_working_memory(const GraphSetup& setup, llama_memory_i& cache, GpuExecutor& executor);

}  // namespace millrace::llama
