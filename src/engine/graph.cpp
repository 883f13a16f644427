#include "engine/graph.h"

#include "base/error.h"

namespace millrace::engine {

Graph::Graph(const Backend& backend, std::size_t max_tensors)
    : backend_(backend),
      max_tensors_(max_tensors),
      context_(
          ggml_init({max_tensors * ggml_tensor_overhead() + ggml_graph_overhead_custom(max_tensors, false),
                     nullptr, true})),
      allocator_(ggml_gallocr_new(ggml_backend_get_default_buffer_type(backend.handle()))) {}

ggml_context* Graph::restart() {
  signature_.clear();
  ggml_reset(context_.get());
  return context_.get();
}

void Graph::finish(ggml_tensor* output, Signature signature) {
  output_ = output;
  ggml_set_output(output);
  graph_ = ggml_new_graph_custom(context_.get(), max_tensors_, false);
  ggml_build_forward_expand(graph_, output);
  for (int i = 0; i < ggml_graph_n_nodes(graph_) && !backend_.is_cpu(); ++i) {
    const ggml_tensor* node = ggml_graph_node(graph_, i);
    if (ggml_backend_dev_supports_op(backend_.device(), node)) continue;
    throw InputError("device {} cannot run this model: it has no {} for {} tensors of this size",
                     backend_.name(), ggml_op_desc(node), ggml_type_name(node->src[0]->type));
  }
  // Left to itself, the allocator would keep its plan for any graph with as many nodes.
  if (!ggml_gallocr_reserve(allocator_.get(), graph_) ||
      !ggml_gallocr_alloc_graph(allocator_.get(), graph_)) {
    throw Error("device {} has no room for a batch's working memory", backend_.name());
  }
  signature_ = std::move(signature);
}

ggml_tensor* Graph::compute() {
  const ggml_status status = ggml_backend_graph_compute(backend_.handle(), graph_);
  if (status != GGML_STATUS_SUCCESS)
    throw Error("device {}: {}", backend_.name(), ggml_status_to_string(status));
  return output_;
}

ggml_tensor* make_input(ggml_context* context, ggml_type type, std::int64_t columns, std::int64_t rows,
                        std::int64_t batches) {
  ggml_tensor* input = ggml_new_tensor_4d(context, type, columns, rows, 1, batches);
  ggml_set_input(input);
  return input;
}

}  // namespace millrace::engine
