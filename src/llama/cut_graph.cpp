#include "llama/cut_graph.h"

#include <algorithm>

#include "base/error.h"
#include "ggml-impl.h"
#include "llama/all_reduce.h"
#include "llama/liveness.h"

namespace millrace::llama {
namespace {

void turn_into_input(ggml_tensor* tensor, const Liveness& liveness) {
  // The result of an operator that worked in place gets memory of its own, and its views must follow it
  // there.
  if (ggml_tensor* storage = tensor->view_src) {
    const auto derives = [&](const ggml_tensor* source) {
      return source != nullptr && (source == tensor || source->view_src == tensor);
    };
    for (ggml_tensor* node : liveness.nodes()) {
      if (node->view_src != storage || liveness.place(node) <= liveness.place(tensor)) continue;
      if (std::ranges::none_of(node->src, derives)) continue;
      node->view_src = tensor;
      node->view_offs -= tensor->view_offs;
    }
    tensor->view_src = nullptr;
    tensor->view_offs = 0;
  }
  tensor->op = GGML_OP_NONE;
  std::ranges::fill(tensor->src, nullptr);
  tensor->flags = GGML_TENSOR_FLAG_INPUT;
}

void keep_until_read(ggml_tensor* tensor) {
  ggml_set_output(tensor);
  ggml_set_output(storage_of(tensor));
}

int added_tensors(const BatchShape& shape, int layers) {
  int most = 0;
  for (const Bands& bands : shape.attention) most = std::max(most, BandedAttention::added_tensors(bands));
  return most * layers;
}

}  // namespace

CutGraph::CutGraph(const GraphSetup& setup, int entry, BatchShape shape, const llama_ubatch& batch,
                   const llama_memory_context_i& cache)
    : setup_(setup),
      entry_(entry),
      shape_(std::move(shape)),
      graph_(setup.model.build(batch, cache, entry == setup.model.layers(),
                               added_tensors(shape_, setup.model.layers()))),
      masks_(*graph_) {
  std::vector<ggml_tensor*> kept;
  cut(kept);
  if (Group* group = setup.model.group())
    add_all_reduces(graph_->get_ctx(), kept, results(), setup.model.shards(), *group);
  if (setup.model.gpu() != nullptr) {
    adapt_to_gpu(kept, cache);
  } else if (setup.settings.rewriter != nullptr) {
    rewritten_ = setup.settings.rewriter->rewrite(graph_->get_ctx(), kept, masks_.visibilities());
  }
  replace_nodes(kept);
}

void CutGraph::cut(std::vector<ggml_tensor*>& kept) {
  const WeightlessModel& model = setup_.model;
  const LayerRange held = setup_.settings.layers;
  const Liveness liveness(*graph_, model);
  const int to = liveness.point(held.end);
  kept = liveness.nodes();
  if (entry_ < model.layers()) {
    const int from = liveness.point(entry_);
    kept = liveness.nodes_between(liveness.point(held.begin), from, to);
    inputs_ = ports(liveness.crossing(from), setup_.traits, entry_, shape_.tokens);
  }
  if (held.end < model.layers()) {
    outputs_ = ports(liveness.crossing(to), setup_.traits, held.end, shape_.tokens);
  } else {
    logits_ = graph_->get_logits();
    keep_until_read(logits_);
  }
  // llama.cpp marks tensors for readers that a stage does not have, which would stop them from being fused.
  for (ggml_tensor* node : kept) {
    if (storage_of(node) != (logits_ ? storage_of(logits_) : nullptr))
      node->flags &= ~GGML_TENSOR_FLAG_OUTPUT;
  }
  for (const Port& port : inputs_) turn_into_input(port.tensor, liveness);
  for (const Port& port : outputs_) keep_until_read(port.tensor);
}

void CutGraph::adapt_to_gpu(std::vector<ggml_tensor*>& kept, const llama_memory_context_i& cache) {
  ggml_context* const arena = graph_->get_ctx();
  const Settings& settings = setup_.settings;
  const llama_context& context = setup_.model.context();
  // llama.cpp's cache of experts fetches its misses when the map of its slots is sent to the GPU.
  for (ggml_tensor* node : kept) {
    if (node->op == GGML_OP_GET_ROWS &&
        std::string_view(node->src[0]->name).starts_with("moe_cache.slot_map"))
      pins_.emplace_back(node, context.backend_ptrs[0]);
  }
  if (settings.rewriter != nullptr && settings.host_expert_layers > 0) {
    HostMatmuls products = settings.rewriter->rewrite_matmuls(arena, kept, settings.threads);
    rewritten_ = std::move(products.operators);
    for (ggml_tensor* node : products.on_cpu) pins_.emplace_back(node, context.backend_cpu);
    for (ggml_tensor* node : products.on_gpu) pins_.emplace_back(node, context.backend_ptrs[0]);
  }

  const std::vector<llama_kv_cache_context*> caches = plain_caches(cache);
  for (const Bands& bands : shape_.attention) {
    const llama_kv_cache* own = caches[attention_.size()]->kv;
    BandedAttention& attention = attention_.emplace_back(arena, bands, shape_.tokens, *setup_.reach);
    for (ggml_tensor* node : kept) {
      if (node->op == GGML_OP_FLASH_ATTN_EXT && masks_.cache_of(node->src[3]) == own) attention.replace(node);
    }
  }

  // Devices that share a layer have only a part of the vocabulary each, and some heads have rows that are no
  // token.
  if (logits_ == nullptr || setup_.model.spans_gpus() ||
      std::cmp_not_equal(logits_->ne[0], setup_.model.model().vocab.n_tokens()) ||
      logits_->ne[1] != shape_.outputs) {
    return;
  }
  shortlists_ = shortlists_of(arena, logits_, setup_.model.gpu());
  if (!shortlists_) return;
  for (ggml_tensor* result : results()) keep_until_read(kept.emplace_back(result));
}

std::vector<ggml_tensor*> CutGraph::results() const {
  if (shortlists_) return {shortlists_->tokens, shortlists_->logits, shortlists_->shares};
  if (logits_ != nullptr) return {logits_};
  std::vector<ggml_tensor*> leaving(outputs_.size());
  std::ranges::transform(outputs_, leaving.begin(), &Port::tensor);
  return leaving;
}

std::vector<CutGraph::Port> CutGraph::ports(const std::vector<ggml_tensor*>& tensors,
                                            const GraphTraits& traits, int layer, std::int64_t tokens) {
  const Layer& cut = traits.layers[layer];
  const auto matches = [&](const ggml_tensor* tensor, Crossing layout) {
    return tensor->type == GGML_TYPE_F32 && ggml_is_contiguous(tensor) &&
           ggml_nelements(tensor) == layout.inner * layout.outer * tokens;
  };
  if (!std::ranges::equal(tensors, cut.crossings, matches))
    throw Error("what crosses the cut before layer {} is not what the model's header led to expect", layer);
  std::vector<Port> ports;
  std::int64_t offset = 0;
  for (const Crossing& layout : cut.crossings) {
    ports.push_back({tensors[ports.size()], layout, offset, cut.crossing_values()});
    offset += layout.inner * layout.outer;
  }
  return ports;
}

void CutGraph::replace_nodes(const std::vector<ggml_tensor*>& kept) {
  ggml_cgraph* graph = nodes();
  std::vector<ggml_tensor*> inputs;
  for (ggml_tensor* leaf : std::span(graph->leafs, graph->n_leafs)) {
    if ((leaf->flags & GGML_TENSOR_FLAG_INPUT) != 0) inputs.push_back(leaf);
  }
  for (const Port& port : inputs_) inputs.push_back(port.tensor);
  ggml_graph_clear(graph);
  for (ggml_tensor* node : kept) ggml_build_forward_expand(graph, node);

  const auto is_read = [&](ggml_tensor* tensor) {
    return tensor != nullptr && ggml_hash_contains(&graph->visited_hash_set, tensor);
  };
  for (const Masks::Inputs& mask : masks_.optional_inputs()) {
    if (std::ranges::any_of(mask, is_read)) continue;
    for (ggml_tensor* tensor : mask) std::erase(inputs, tensor);
  }
  // llama.cpp fills the other inputs without looking, so they need memory even if nothing reads them. They go
  // behind a view, since the allocator notices growth only in what a node reads.
  const int computed = graph->n_nodes;
  for (ggml_tensor* input : inputs) {
    if (!is_read(input))
      ggml_build_forward_expand(graph, ggml_view_1d(graph_->get_ctx(), input, ggml_nelements(input), 0));
  }
  // Those views move to the front, since ggml's back end for several GPUs cannot end a graph on one.
  std::rotate(graph->nodes, graph->nodes + computed, graph->nodes + graph->n_nodes);
}

bool CutGraph::fits(int entry, Microbatch& batch) {
  if (entry != entry_ || !batch.take_shape(shape_)) return false;
  if (!attention_.empty()) {
    // llama.cpp wants the same sequences as before, but only its own masks depend on them.
    graph_->params.ubatch.n_seqs_unq = batch.padded().n_seqs_unq;
    graph_->params.ubatch.seq_id_unq = batch.padded().seq_id_unq;
  }
  const WeightlessModel& model = setup_.model;
  return graph_->can_reuse(
      model.parameters(*graph_, batch.padded(), batch.context(), entry == model.layers()));
}

// Calls copy(place in the rows, place in the tensor, floats).
template <typename Copy>
void CutGraph::for_each_piece(const Port& port, std::span<const std::int32_t> places,
                              const Copy& copy) const {
  const auto [inner, outer] = port.layout;
  for (std::int64_t piece = 0; piece < outer; ++piece) {
    for (std::int64_t token = 0; token < std::ssize(places); ++token)
      copy(places[token] * port.row_values + port.offset + piece * inner,
           (piece * shape_.tokens + token) * inner, inner);
  }
}

void CutGraph::set_inputs(Microbatch& batch, std::span<const Row> rows, std::span<const float> activations,
                          CellLists& lists) {
  llama_ubatch& padded = batch.padded();
  std::vector<std::int32_t>& places = padded.data->batch_idxs;
  for (const Port& port : inputs_) {
    // Inputs are always in main memory.
    auto* values = static_cast<float*>(port.tensor->data);
    for_each_piece(port, places, [&](auto row, auto inside, auto count) {
      std::copy_n(&activations[row], count, values + inside);
    });
  }
  if (shortlists_) {
    auto* inverse = static_cast<float*>(shortlists_->inverse_temperatures->data);
    for (std::size_t i = 0; i < places.size(); ++i) {
      if (padded.output[i] != 0) *inverse++ = 1 / rows[places[i]].temperature;
    }
  }
  if (const ggml_tensor* states = setup_.model.mtp_states()) {
    // llama.cpp reads and writes the states at these indices. Padding writes to the last, which nobody reads.
    for (std::int32_t& place : places) place = rows[place].state;
    if (entry_ == setup_.model.layers()) padded.data->embd_state_row = places;
    std::fill(places.begin() + std::ssize(batch.rows()), places.end(), states->ne[1] - 1);
  }
  graph_->set_inputs(&padded);
  if (setup_.model.gpu() == nullptr && rewritten_) masks_.list_cells(padded, lists);
  for (std::size_t i = 0; i < attention_.size(); ++i) attention_[i].set_inputs(batch.lane_assignments()[i]);
}

void CutGraph::get_outputs(std::span<const std::int32_t> places, std::span<float> activations,
                           const std::function<const float*(const ggml_tensor*)>& values_of) const {
  for (const Port& port : outputs_) {
    const float* values = values_of(port.tensor);
    for_each_piece(port, places, [&](auto row, auto inside, auto count) {
      std::copy_n(values + inside, count, &activations[row]);
    });
  }
}

}  // namespace millrace::llama
