#include "llama/executor.h"

#include <algorithm>

#include "base/error.h"
#include "base/units.h"
#include "llama/liveness.h"
#include "llama/memory_kinds.h"
#include "llama/runtime.h"

namespace millrace::llama {
namespace {

// The batches in flight round a pipeline differ a little in size, and take turns.
constexpr std::size_t kCpuGraphs = 8;

}  // namespace

Executor::Executor(llama_context& context, ggml_backend_dev_t gpu, int threads)
    : context_(context), gpu_(gpu) {
  ggml_backend_dev_t cpu = ggml_backend_get_device(context.backend_cpu);
  ggml_threadpool_params params = ggml_threadpool_params_default(threads);
  params.poll = 0;  // Idle threads sleep at once: the network thread and side tasks can use their cores.
  const auto start =
      backend_function<ggml_threadpool* (*)(ggml_threadpool_params*)>(cpu, "ggml_threadpool_new");
  threads_.reset(start(&params), backend_function<void (*)(ggml_threadpool*)>(cpu, "ggml_threadpool_free"));
  context.attach_threadpool(threads_.get(), threads_.get());
  context.set_n_threads(threads, threads);
  if (gpu != nullptr) return;
  allocator_.reset(ggml_gallocr_new(ggml_backend_dev_buffer_type(lazy_host_device())));
  backend_function<ggml_backend_set_n_threads_t>(cpu, "ggml_backend_set_n_threads")(context.backend_cpu,
                                                                                    threads);
  backend_function<void (*)(ggml_backend_t, ggml_threadpool*)>(cpu, "ggml_backend_cpu_set_threadpool")(
      context.backend_cpu, threads_.get());
}

CutGraph& Executor::prepare(const std::function<bool(CutGraph&)>& fits,
                            const std::function<std::unique_ptr<CutGraph>()>& make) {
  const auto known = std::ranges::find_if(graphs_, [&](const auto& graph) { return fits(*graph); });
  if (known != graphs_.end()) {
    graphs_.splice(graphs_.begin(), graphs_, known);
    return *graphs_.front();
  }
  std::unique_ptr<CutGraph> graph;
  bool placed = false;
  if (gpu_ != nullptr) {
    ggml_backend_sched_reset(context_.get_sched());
    graphs_.clear();
    graph = make();
    placed = ggml_backend_sched_alloc_graph(context_.get_sched(), graph->nodes());
  } else {
    // The graphs share one buffer. When it grows it moves, and the others' addresses are no good.
    graph = make();
    const std::size_t before = ggml_gallocr_get_buffer_size(allocator_.get(), 0);
    placed = ggml_gallocr_reserve(allocator_.get(), graph->nodes()) &&
             ggml_gallocr_alloc_graph(allocator_.get(), graph->nodes());
    if (!placed || ggml_gallocr_get_buffer_size(allocator_.get(), 0) != before) graphs_.clear();
    if (graphs_.size() == kCpuGraphs) graphs_.pop_back();
  }
  if (!placed) throw Error("there is no room for a batch's working memory: {}", take_logged_error());
  return *graphs_.emplace_front(std::move(graph));
}

void Executor::compute(const CutGraph& graph, bool many_tokens) {
  const ggml_status status = gpu_ != nullptr
                                 ? context_.graph_compute(graph.nodes(), many_tokens)
                                 : ggml_backend_graph_compute(context_.backend_cpu, graph.nodes());
  if (gpu_ != nullptr) ggml_backend_sched_synchronize(context_.get_sched());
  if (status != GGML_STATUS_SUCCESS)
    throw Error("{}: {}", ggml_status_to_string(status), take_logged_error());
}

std::span<float> Executor::logits(const CutGraph& graph) {
  ggml_tensor* tensor = graph.logits();
  const std::size_t values = ggml_nelements(tensor);
  if (values == 0 || ggml_backend_buffer_is_host(storage_of(tensor)->buffer))
    return {static_cast<float*>(tensor->data), values};
  const std::size_t bytes = ggml_nbytes(tensor);
  if (!logits_ || ggml_backend_buffer_get_size(logits_.get()) < bytes) {
    ggml_backend_buffer_type_t pinned = ggml_backend_dev_host_buffer_type(gpu_);
    logits_.reset(ggml_backend_buft_alloc_buffer(pinned ? pinned : ggml_backend_cpu_buffer_type(), bytes));
    if (!logits_) throw Error("there is no room for {} of logits", format_bytes(bytes));
  }
  auto* copy = static_cast<float*>(ggml_backend_buffer_get_base(logits_.get()));
  ggml_backend_tensor_get(tensor, copy, 0, bytes);
  return {copy, values};
}

}  // namespace millrace::llama
