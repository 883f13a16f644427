#include "engine/gather_plan.h"

#include <algorithm>
#include <cmath>

#include "engine/block_table.h"

namespace millrace::engine {
namespace {

constexpr int kBlockMultiple = 256 / kKvBlockTokens;  // The fastest GPU kernels want multiples of 256 tokens.

int blocks_seen(const Slice& slice) { return blocks_for(slice.position + slice.tokens); }

using Stream = std::vector<const Slice*>;

AttentionCall lay_out(const std::vector<Stream>& streams) {
  AttentionCall call{.streams = static_cast<int>(streams.size())};
  for (const Stream& stream : streams) {
    int blocks = kBlockMultiple - 1;
    for (const Slice* slice : stream) blocks += blocks_seen(*slice);
    call.stream_blocks = std::max(call.stream_blocks, blocks / kBlockMultiple * kBlockMultiple);
  }
  const std::size_t stream_tokens = call.stream_blocks * kKvBlockTokens;
  const ggml_fp16_t hidden = ggml_fp32_to_fp16(-INFINITY);
  for (const Stream& stream : streams) {
    const std::size_t first_block = call.blocks.size();
    for (const Slice* slice : stream) {
      const std::size_t first_token = (call.blocks.size() - first_block) * kKvBlockTokens;
      call.blocks.insert(call.blocks.end(), slice->blocks.begin(),
                         slice->blocks.begin() + blocks_seen(*slice));
      for (int i = 0; i < slice->tokens; ++i) {
        call.rows.push_back(slice->row + i);
        call.mask.resize(call.mask.size() + stream_tokens, hidden);
        std::fill_n(call.mask.end() - stream_tokens + first_token, slice->position + i + 1, ggml_fp16_t{0});
      }
    }
    call.blocks.resize(first_block + call.stream_blocks, stream.front()->blocks.front());
  }
  call.queries = static_cast<int>(call.rows.size()) / call.streams;
  return call;
}

}  // namespace

std::vector<AttentionCall> plan_attention(std::span<const Slice> slices) {
  std::int64_t decodes = 0;
  std::int64_t decode_blocks = 0;
  for (const Slice& slice : slices) {
    decodes += slice.tokens == 1 ? 1 : 0;
    decode_blocks += slice.tokens == 1 ? blocks_seen(slice) : 0;
  }
  std::vector<Stream> separate;
  Stream shared;
  for (const Slice& slice : slices) {
    if (slice.tokens == 1 && blocks_seen(slice) <= 2 * decode_blocks / decodes + kBlockMultiple) {
      separate.push_back({&slice});
    } else {
      shared.push_back(&slice);
    }
  }
  std::vector<AttentionCall> calls;
  if (!separate.empty()) calls.push_back(lay_out(separate));
  if (!shared.empty()) calls.push_back(lay_out({shared}));
  return calls;
}

}  // namespace millrace::engine
