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

}  // namespace

CutGraph::CutGraph(const WeightlessModel& model, const Anatomy& anatomy, LayerRange held, int entry,
                   const llama_ubatch& batch, const llama_memory_context_i& cache, const Tuning* tuning)
    : entry_(entry), graph_(model.build(batch, cache, entry == model.layers())), masks_(*graph_) {
  const Liveness liveness(*graph_, model);
  const int to = liveness.point(held.end);
  std::vector<ggml_tensor*> kept = liveness.nodes();
  if (entry < model.layers()) {
    const int from = liveness.point(entry);
    kept = liveness.nodes_between(liveness.point(held.begin), from, to);
    inputs_ = ports(liveness.crossing(from), anatomy, entry, batch.n_tokens);
  }
  if (held.end < model.layers()) {
    outputs_ = ports(liveness.crossing(to), anatomy, held.end, batch.n_tokens);
  } else {
    logits_ = graph_->get_logits();
    keep_until_read(logits_);
    if (model.feeds_mtp()) outputs_ = {{graph_->get_h_nextn(), {anatomy.width, 1}, 0, anatomy.width}};
  }
  // llama.cpp marks tensors for readers that a stage does not have, which would stop them from being fused.
  for (ggml_tensor* node : kept) {
    if (storage_of(node) != (logits_ ? storage_of(logits_) : nullptr))
      node->flags &= ~GGML_TENSOR_FLAG_OUTPUT;
  }
  for (const Port& port : inputs_) turn_into_input(port.tensor, liveness);
  for (const Port& port : outputs_) keep_until_read(port.tensor);
  if (Group* group = model.group()) {
    std::vector<ggml_tensor*> leaving(outputs_.size());
    std::ranges::transform(outputs_, leaving.begin(), &Port::tensor);
    add_all_reduces(graph_->get_ctx(), kept, leaving, model.cutouts(), *group);
  }
  if (tuning != nullptr) tuned_ = tuning->rewrite(graph_->get_ctx(), kept, masks_.visibilities());
  replace_nodes(kept);
}

std::vector<CutGraph::Port> CutGraph::ports(const std::vector<ggml_tensor*>& tensors, const Anatomy& anatomy,
                                            int layer, std::int64_t tokens) {
  const Layer& cut = anatomy.layers[layer];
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
  for (ggml_tensor* input : inputs) {
    if (!is_read(input))
      ggml_build_forward_expand(graph, ggml_view_1d(graph_->get_ctx(), input, ggml_nelements(input), 0));
  }
}

bool CutGraph::fits(const WeightlessModel& model, int entry, const llama_ubatch& batch,
                    const llama_memory_context_i& cache) {
  return entry == entry_ &&
         graph_->can_reuse(model.parameters(*graph_, batch, cache, entry == model.layers()));
}

// Calls copy(place in the rows, place in the tensor, floats).
template <typename Copy>
void CutGraph::for_each_piece(const Port& port, const llama_ubatch& batch, const Copy& copy) {
  const auto [inner, outer] = port.layout;
  std::int64_t inside = 0;
  for (std::int64_t piece = 0; piece < outer; ++piece) {
    for (const std::int64_t row : batch.data->batch_idxs) {
      copy(row * port.row_values + port.offset + piece * inner, inside, inner);
      inside += inner;
    }
  }
}

void CutGraph::set_inputs(const llama_ubatch& batch, std::span<const float> rows) {
  graph_->set_inputs(&batch);
  if (tuned_) masks_.list_cells(batch);
  for (const Port& port : inputs_) {
    // Inputs are always in main memory.
    auto* values = static_cast<float*>(port.tensor->data);
    for_each_piece(port, batch, [&](auto row, auto inside, auto count) {
      std::copy_n(&rows[row], count, values + inside);
    });
  }
}

void CutGraph::get_outputs(const llama_ubatch& batch, std::span<float> rows) {
  for (const Port& port : outputs_) {
    const auto* values = static_cast<const float*>(port.tensor->data);
    if (!ggml_backend_buffer_is_host(storage_of(port.tensor)->buffer)) {
      staging_.resize(ggml_nelements(port.tensor));
      ggml_backend_tensor_get(port.tensor, staging_.data(), 0, ggml_nbytes(port.tensor));
      values = staging_.data();
    }
    for_each_piece(port, batch, [&](auto row, auto inside, auto count) {
      std::copy_n(values + inside, count, &rows[row]);
    });
  }
}

}  // namespace millrace::llama
