#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/operations.h"

namespace millrace::engine {

// ggml has no paged attention, so on a GPU a layer copies the blocks it needs side by side and attends to the
// copy. One call takes `streams` equal rectangles of `queries` queries by `stream_blocks` blocks.
struct AttentionCall {
  int streams = 0;
  int queries = 0;
  int stream_blocks = 0;
  std::vector<std::int32_t> rows;    // The pass's row for each query.
  std::vector<std::int32_t> blocks;  // Stream by stream.
  std::vector<ggml_fp16_t> mask;     // For each query, 0 at the tokens it sees and minus infinity elsewhere.
};

// At most two calls, however many the slices: one with a stream for each decoding sequence, and one in which
// prompt slices share a stream. A sequence far longer than the rest goes with the prompts, so as not to pad
// the others.
std::vector<AttentionCall> plan_attention(std::span<const Slice> slices);

}  // namespace millrace::engine
