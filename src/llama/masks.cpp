#include "llama/masks.h"

#include <algorithm>

#include "ggml-impl.h"
#include "llama-kv-cache-iswa.h"
#include "llama-memory-hybrid-iswa.h"
#include "llama-memory-hybrid.h"

namespace millrace::llama {
namespace {

// Casts `input` only if its type is exactly Input, since a subclass may fill its masks in another way.
template <typename Input>
const Input* exactly(const llm_graph_input_i& input) {
  return typeid(input) == typeid(Input) ? static_cast<const Input*>(&input) : nullptr;
}

// The visibility of only the tokens that have logits. The mask has the same number of rows for each part of
// the batch along its last axis, so a part with fewer outputs repeats its last.
Visibility outputs_of(const Visibility& all, const llama_ubatch& batch, const ggml_tensor& mask) {
  Visibility outputs;
  const std::int64_t slice_tokens = batch.n_tokens / mask.ne[3];
  for (std::int64_t slice = 0; slice < mask.ne[3]; ++slice) {
    std::int64_t last = slice * slice_tokens;
    for (std::int64_t i = last; i < (slice + 1) * slice_tokens; ++i) {
      if (batch.output[i] != 0) outputs.tokens.push_back(all.tokens[last = i]);
    }
    outputs.tokens.resize((slice + 1) * mask.ne[1], all.tokens[last]);
  }
  return outputs;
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
  // Gemma 4's layers that only read another's KV leave out the tokens that have no logits.
  const auto prunes = [](const auto& input) {
    const llm_graph_input_i& any = *input;
    return std::string_view(typeid(any).name()).ends_with("gemma4_prune");
  };
  if (std::ranges::none_of(graph.inputs, prunes)) return;
  for (const ggml_tensor* node : std::span(graph.get_gf()->nodes, graph.get_gf()->n_nodes)) {
    if (node->op == GGML_OP_FLASH_ATTN_EXT && !visibilities_.contains(node->src[3])) add_for_outputs(*node);
  }
}

void Masks::add_for_outputs(const ggml_tensor& attention) {
  const ggml_tensor* keys = attention.src[1];
  while (keys->src[0] != nullptr) keys = keys->src[0];
  for (Mask& mask : masks_) {
    if (std::ranges::count(mask.cache->layers, keys, &llama_kv_cache::kv_layer::k) > 0)
      visibilities_[mask.for_outputs = attention.src[3]];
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

std::vector<Masks::Inputs> Masks::optional_inputs() const {
  std::vector<Inputs> inputs;
  inputs.reserve(masks_.size());
  for (const Mask& mask : masks_) inputs.push_back({mask.tensors.raw, mask.tensors.rows, mask.for_outputs});
  return inputs;
}

const llama_kv_cache* Masks::cache_of(const ggml_tensor* mask) const {
  const auto found = std::ranges::find(masks_, mask, [](const Mask& one) { return one.tensors.raw; });
  return found == masks_.end() ? nullptr : found->cache;
}

void Masks::list_cells(const llama_ubatch& batch, CellLists& lists) {
  for (const Mask& mask : masks_) {
    const Visibility& all = visibilities_[mask.tensors.raw] = lists.visible(*mask.cache, batch);
    if (mask.for_outputs != nullptr)
      visibilities_[mask.for_outputs] = outputs_of(all, batch, *mask.for_outputs);
  }
}

}  // namespace millrace::llama
