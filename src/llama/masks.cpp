#include "llama/masks.h"

#include <algorithm>

#include "base/error.h"
#include "llama-kv-cache-iswa.h"
#include "llama-memory-hybrid-iswa.h"
#include "llama-memory-hybrid.h"

namespace millrace::llama {
namespace {

// A subclass may fill its masks in another way.
template <typename Input>
const Input* exactly(const llm_graph_input_i& input) {
  return typeid(input) == typeid(Input) ? static_cast<const Input*>(&input) : nullptr;
}

int first_visible(const llama_kv_cache& cache, int position) {
  const auto window = static_cast<int>(cache.n_swa);
  if (cache.swa_type == LLAMA_SWA_TYPE_STANDARD) return std::max(0, position + 1 - window);
  return cache.swa_type == LLAMA_SWA_TYPE_CHUNKED ? position / window * window : 0;
}

}  // namespace

Masks::Masks(const llm_graph_result& graph) {
  const auto one = [&](const auto* input) {
    if (input != nullptr) add(input->self_attn_mask, input->mctx);
  };
  const auto two = [&](const auto* input) {
    if (input == nullptr) return;
    add(input->self_attn_mask, input->mctx->get_base());
    add(input->self_attn_mask_swa, input->mctx->get_swa());
  };
  for (const auto& input : graph.inputs) {
    one(exactly<llm_graph_input_attn_kv>(*input));
    one(exactly<llm_graph_input_attn_k>(*input));
    two(exactly<llm_graph_input_attn_kv_iswa>(*input));
    two(exactly<llm_graph_input_attn_k_iswa>(*input));
    if (const auto* hybrid = exactly<llm_graph_input_mem_hybrid>(*input)) one(hybrid->get_attn());
    if (const auto* hybrid = exactly<llm_graph_input_mem_hybrid_k>(*input)) one(hybrid->get_attn());
    if (const auto* hybrid = exactly<llm_graph_input_mem_hybrid_iswa>(*input)) two(hybrid->get_attn());
  }
}

void Masks::add(const llm_attn_mask& mask, const llama_kv_cache_context* cache) {
  const llama_kv_cache& kv = *cache->kv;
  if (mask.raw == nullptr || mask.block_uniform || kv.get_n_stream() != 1 || kv.hparams.use_alibi ||
      kv.swa_type == LLAMA_SWA_TYPE_SYMMETRIC) {
    return;
  }
  masks_.push_back({mask, &kv});
  visibilities_[mask.raw];
}

std::vector<std::pair<ggml_tensor*, ggml_tensor*>> Masks::optional_inputs() const {
  std::vector<std::pair<ggml_tensor*, ggml_tensor*>> inputs;
  inputs.reserve(masks_.size());
  for (const Mask& mask : masks_) inputs.emplace_back(mask.tensors.raw, mask.tensors.rows);
  return inputs;
}

void Masks::list_cells(const llama_ubatch& batch) {
  const auto tokens = static_cast<int>(batch.n_tokens);
  for (Mask& mask : masks_) {
    const llama_kv_cells& cache = mask.cache->get_cells(0);
    std::size_t most = 0;
    for (const llama_seq_id sequence : std::span(batch.seq_id_unq, batch.n_seqs_unq))
      most += cache.seq_n_cells(sequence);
    mask.cells.clear();
    mask.cells.reserve(most);  // So that pointers into it stay good.

    std::vector<Visibility::Token>& seen = visibilities_[mask.tensors.raw].tokens;
    seen.resize(tokens);
    std::vector<Visibility::Token> lists(batch.n_seqs_unq);
    for (int i = 0; i < tokens; ++i) {
      const llama_seq_id sequence = batch.seq_id[i][0];
      const int begin = first_visible(*mask.cache, batch.pos[i]);
      Visibility::Token& list = lists[batch.seq_idx[sequence]];
      if (list.cells == nullptr) {
        list = {mask.cells.data() + mask.cells.size(), begin, begin, begin};
        const auto& held = cache.seq_pos_get(sequence);
        for (auto cell = held.lower_bound({begin, 0}); cell != held.end() && cell->first == list.end;
             ++cell) {
          mask.cells.push_back(static_cast<std::int32_t>(cell->second));
          ++list.end;
        }
      }
      if (batch.pos[i] >= list.end) throw Error("the cache has lost position {} of a sequence", list.end);
      seen[i] = {list.cells, list.first, begin, batch.pos[i] + 1};
    }
  }
}

}  // namespace millrace::llama
