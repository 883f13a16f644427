#include "llama/cache_layout.h"

#include <numeric>

#include "base/error.h"
#include "llama-kv-cache-dsa-iswa.h"
#include "llama-kv-cache-dsv4.h"
#include "llama-kv-cache-msa.h"
#include "llama-memory-hybrid-idx.h"
#include "llama-memory-hybrid-iswa.h"
#include "llama/cell_lists.h"

namespace millrace::llama {
namespace {

// The rows from `begin` to `end` of a tensor that has a plane for each sequence.
Strip strip_in_plane(ggml_tensor* tensor, std::uint32_t layer, int plane, std::int64_t begin,
                     std::int64_t end) {
  Strip strip{tensor, static_cast<int>(layer), plane * tensor->nb[2], tensor->nb[1]};
  strip.rows.resize(end - begin);
  std::iota(strip.rows.begin(), strip.rows.end(), begin);
  return strip;
}

}  // namespace

CacheLayout::CacheLayout(llama_memory_i& cache, const GraphTraits& traits) : traits_(traits) {
  find_parts(&cache);
}

void CacheLayout::find_parts(llama_memory_i* cache) {
  const auto find_in = [&](const auto&... parts) { (find_parts(parts.get()), ...); };
  if (cache == nullptr) return;
  if (const auto* cells = dynamic_cast<llama_kv_cache*>(cache)) return cell_caches_.push_back(cells);
  if (const auto* both = dynamic_cast<llama_kv_cache_iswa*>(cache))
    return find_in(both->kv_base, both->kv_swa);
  if (const auto* both = dynamic_cast<llama_kv_cache_dsa*>(cache)) return find_in(both->kv_mla, both->kv_lid);
  if (const auto* both = dynamic_cast<llama_kv_cache_dsa_iswa*>(cache))
    return find_in(both->kv_dsa, both->kv_swa);
  if (const auto* both = dynamic_cast<llama_kv_cache_msa*>(cache))
    return find_in(both->kv_base, both->kv_idx);
  if (const auto* both = dynamic_cast<llama_memory_hybrid_iswa*>(cache))
    return find_in(both->mem_attn, both->mem_recr);
  if (auto* indexed = dynamic_cast<llama_memory_hybrid_idx*>(cache)) {
    indexed_ = indexed;
    return find_in(indexed->mem_attn, indexed->mem_recr, indexed->mem_idx);
  }
  if (const auto* both = dynamic_cast<llama_memory_hybrid*>(cache))
    return find_in(both->mem_attn, both->mem_recr);
  if (const auto* all = dynamic_cast<llama_kv_cache_dsv4*>(cache)) {
    compressed_ = {{all->get_csa(), all->get_csa_state()},
                   {all->get_hca(), all->get_hca_state()},
                   {all->get_lid(), all->get_lid_state()}};
    return find_in(all->kv_raw);
  }
  recurrent_ = dynamic_cast<llama_memory_recurrent*>(cache);
  MILLRACE_CHECK(recurrent_ != nullptr);
}

std::vector<Strip> CacheLayout::strips(int slot, const Segment& segment, LayerRange layers) const {
  std::vector<Strip> strips;
  for (const llama_kv_cache* cache : cell_caches_) {
    if (cache->swa_type == LLAMA_SWA_TYPE_NONE) {
      add_cells(*cache, slot, segment.begin, segment.end, strips);
    } else if (segment.is_checkpoint) {
      add_cells(*cache, slot, first_visible(*cache, segment.end), segment.end, strips);
    }
  }
  for (const auto& [cache, state] : compressed_) {
    for (const auto& layer : cache->layers)
      strips.push_back(
          strip_in_plane(layer.k, layer.il, slot, segment.begin / state->ratio, segment.end / state->ratio));
  }
  if (segment.is_checkpoint) add_states(slot, strips);
  std::erase_if(strips,
                [&](const Strip& strip) { return !layers.contains(strip.layer) || strip.bytes() == 0; });
  return strips;
}

void CacheLayout::add_cells(const llama_kv_cache& cache, int slot, int begin, int end,
                            std::vector<Strip>& strips) const {
  if (cache.layers.empty()) return;
  std::vector<std::uint32_t> rows;
  const auto& held = cache.get_cells(slot).seq_pos_get(slot);
  for (auto cell = held.lower_bound({begin, 0}); cell != held.end() && cell->first < end; ++cell)
    rows.push_back(cell->second);
  if (std::ssize(rows) != end - begin)
    throw Error("the cache lacks some of the positions from {} to {}", begin, end);

  std::optional<Split> by_heads;
  if (const TensorSplit& split = traits_.tensor_split; split.attention_units > 0 && !split.whole_kv)
    by_heads = Split{.units = split.attention_units, .segments = {1}};
  const std::size_t stream = cache.seq_to_stream[slot];
  for (const auto& layer : cache.layers) {
    const auto index = static_cast<int>(layer.il);
    strips.push_back({layer.k, index, stream * layer.k->nb[2], layer.k->nb[1], rows, 0, by_heads});
    if (layer.v == nullptr) continue;
    const std::size_t row_bytes = ggml_row_size(layer.v->type, cache.hparams.n_embd_v_gqa(layer.il));
    const std::size_t transposed_rows = cache.v_trans ? layer.v->ne[1] : 0;
    strips.push_back({layer.v, index, stream * layer.v->nb[2], row_bytes, rows, transposed_rows, by_heads});
  }
}

void CacheLayout::add_states(int slot, std::vector<Strip>& strips) const {
  for (const auto& [cache, state] : compressed_) {
    for (const auto& layer : state->layers) {
      for (ggml_tensor* tensor : {layer.kv, layer.score})
        strips.push_back(strip_in_plane(tensor, layer.il, slot, 0, state->state_size));
    }
  }
  if (recurrent_ == nullptr) return;
  const std::int32_t cell = recurrent_->cells[slot].tail;
  if (cell < 0) throw Error("the cache has no state for a sequence");
  for (std::uint32_t layer = 0; layer < recurrent_->r_l.size(); ++layer) {
    // A group divides each state as it divides the weight that has the same channels or heads.
    const auto add = [&](ggml_tensor* tensor, std::string_view like) {
      if (tensor == nullptr) return;
      strips.push_back(strip_in_plane(tensor, layer, 0, cell, cell + 1));
      strips.back().is_state = tensor == recurrent_->s_l[layer];
      const auto weight = traits_.weights.find(std::format("blk.{}.{}", layer, like));
      if (weight != traits_.weights.end()) strips.back().split = weight->second.split;
    };
    add(recurrent_->r_l[layer], "ssm_conv1d.weight");
    add(recurrent_->s_l[layer], "ssm_a");
    add(recurrent_->p_l[layer], {});
  }
}

void CacheLayout::note_written(int slot) const {
  if (indexed_ != nullptr) indexed_->mem_idx_stale_set(slot, 0);
}

}  // namespace millrace::llama
