#include "llama/microbatch.h"

#include <algorithm>

#include "llama-kv-cache-iswa.h"
#include "llama-memory-hybrid-iswa.h"
#include "llama-memory-hybrid.h"

namespace millrace::llama {
namespace {

// An existing graph is reused if it has at most this many times the tokens, or the query-key pairs, of a new
// one.
constexpr double kMostSpareTokens = 1.15;
constexpr double kMostSparePairs = 1.2;
constexpr int kSpareOutputs = 4;
// A small batch is bound by memory, so an oversized graph of this many tokens, or extra query-key pairs,
// costs it little.
constexpr int kFreeTokens = 128;
constexpr int kFreePairs = 1 << 16;

// The size of the cache's tensors, of which the last cell is the spare one.
int all_cells(const llama_kv_cache_context& cache) { return static_cast<int>(cache.kv->get_size()) + 1; }

}  // namespace

std::vector<llama_kv_cache_context*> plain_caches(const llama_memory_context_i& context) {
  if (typeid(context) == typeid(llama_kv_cache_context))
    return {const_cast<llama_kv_cache_context*>(&static_cast<const llama_kv_cache_context&>(context))};
  if (typeid(context) == typeid(llama_memory_hybrid_context))
    return plain_caches(*static_cast<const llama_memory_hybrid_context&>(context).ctx_attn);
  if (typeid(context) == typeid(llama_memory_hybrid_iswa_context))
    return plain_caches(*static_cast<const llama_memory_hybrid_iswa_context&>(context).ctx_attn);
  if (typeid(context) != typeid(llama_kv_cache_iswa_context)) return {};
  const auto& both = static_cast<const llama_kv_cache_iswa_context&>(context);
  return {plain_caches(*both.ctx_base).at(0), plain_caches(*both.ctx_swa).at(0)};
}

void set_aside_spare_cells(llama_memory_i& cache) {
  const llama_memory_context_ptr whole = cache.init_full();
  for (const llama_kv_cache_context* plain : plain_caches(*whole))
    plain->kv->v_cells[0].resize(plain->kv->get_size() - 1);
}

std::int64_t BatchShape::pairs() const {
  std::int64_t sum = 0;
  for (const Bands& bands : attention) sum += bands.pairs();
  return sum;
}

Microbatch::Microbatch(llama_memory_context_i& context, CellLists& lists, std::optional<Reach> reach)
    : context_(context),
      real_(context.get_ubatch()),
      padded_(real_),
      outputs_(static_cast<int>(std::count(real_.output, real_.output + real_.n_tokens, 1))),
      tightest_{static_cast<int>(real_.n_tokens), outputs_} {
  if (!reach) return;
  // A batch for a recurrent model is not padded, since the state would take the padding for text.
  if (!real_.equal_seqs()) tightest_ = {regular_size(tightest_.tokens), regular_size(outputs_)};
  caches_ = plain_caches(context);
  for (llama_kv_cache_context* cache : caches_) {
    cache->n_kv = all_cells(*cache);  // Otherwise the graph would change as the cache fills.
    LaneAssignment& lane_assignment = lane_assignments_.emplace_back(lists.visible(*cache->kv, real_));
    lane_assignment.lanes = lanes_of(lane_assignment.visibility, *reach);
    tightest_.attention.push_back(
        bands_for(lane_assignment.lanes, tightest_.tokens, all_cells(*cache), *reach));
  }
}

bool Microbatch::has_suitable_size(const BatchShape& shape) const {
  const bool is_loose = is_loose_ && tightest_.tokens > kExactTokens;
  const double most_pairs =
      kMostSparePairs * static_cast<double>(tightest_.pairs()) + (is_loose ? kFreePairs : 0);
  if (static_cast<double>(shape.pairs()) > most_pairs) return false;
  if (caches_.empty() || real_.equal_seqs())
    return shape.tokens == tightest_.tokens && shape.outputs == tightest_.outputs;
  const auto suits = [&](int room, int needed, int spare) {
    const int most = regular_size(static_cast<int>(needed * kMostSpareTokens) + spare);
    return room >= needed && room <= std::max(most, is_loose ? kFreeTokens : 0);
  };
  const bool has_prompt = real_.n_tokens > real_.n_seqs_unq;
  return suits(shape.tokens, static_cast<int>(real_.n_tokens), 0) &&
         suits(shape.outputs, outputs_, has_prompt ? kSpareOutputs : 0);
}

bool Microbatch::take_shape(const BatchShape& shape) {
  if (!has_suitable_size(shape)) return false;
  for (std::size_t i = 0; i < lane_assignments_.size(); ++i) {
    std::optional<std::vector<LanePosition>> lane_positions =
        find_lane_positions(shape.attention[i], lane_assignments_[i].lanes);
    if (!lane_positions) return false;
    lane_assignments_[i].lane_positions = std::move(*lane_positions);
  }
  pad(shape);
  return true;
}

void Microbatch::pad(const BatchShape& shape) {
  const std::size_t tokens = shape.tokens;
  padded_ = real_;
  padded_.data = std::make_shared<llama_ubatch::data_t>(*real_.data);
  llama_ubatch::data_t& data = *padded_.data;
  const auto repeat_last = [&](auto& values) {
    values.resize(tokens, values.back());
    return values.data();
  };
  padded_.n_tokens = tokens;
  if (!real_.equal_seqs()) padded_.n_seqs = tokens;
  padded_.token = repeat_last(data.token);
  padded_.n_seq_id = repeat_last(data.n_seq_id);
  padded_.seq_id = repeat_last(data.seq_id);
  padded_.seq_id_unq = data.seq_id_unq.data();
  repeat_last(data.batch_idxs);
  data.pos.clear();
  for (std::uint32_t axis = 0; axis < real_.n_pos; ++axis) {
    data.pos.insert(data.pos.end(), real_.pos + axis * real_.n_tokens,
                    real_.pos + (axis + 1) * real_.n_tokens);
    data.pos.resize((axis + 1) * tokens, data.pos.back());
  }
  padded_.pos = data.pos.data();

  data.output.resize(tokens);
  int missing = shape.outputs - outputs_;
  for (auto output = data.output.rbegin(); missing > 0; ++output) missing -= 1 - std::exchange(*output, 1);
  padded_.output = data.output.data();

  for (llama_kv_cache_context* cache : caches_)
    cache->sinfos[cache->i_cur].idxs[0].resize(tokens, all_cells(*cache) - 1);
}

}  // namespace millrace::llama
