#include "llama/gpu_executor.h"

#include <algorithm>

#include "base/error.h"
#include "base/units.h"
#include "ggml-impl.h"
#include "llama/liveness.h"

// cmake/llama/shared_memory.patch adds this.
extern "C" void ggml_backend_sched_borrow_memory(ggml_backend_sched_t schedule, ggml_backend_sched_t owner);

namespace millrace::llama {
namespace {

constexpr std::size_t kGpuGraphs = 128;
constexpr int kMostReservedPieces = 256;

bool is_in_host(ggml_tensor* tensor) { return ggml_backend_buffer_is_host(storage_of(tensor)->buffer); }

std::size_t room_for(const ggml_tensor* tensor) { return GGML_PAD(ggml_nbytes(tensor), TENSOR_ALIGNMENT); }

std::size_t result_bytes(const CutGraph& graph) {
  std::size_t bytes = 0;
  for (const ggml_tensor* tensor : graph.results()) bytes += room_for(tensor);
  return bytes;
}

}  // namespace

// With experts in main memory the threads spin, since they have work in every layer and waking them would
// take as long as that work. With several GPUs only one graph is kept, since ggml keeps the parts of only the
// latest graph's tensors.
GpuExecutor::GpuExecutor(llama_context& context, const Settings& settings)
    : Executor(context, settings.threads, settings.host_expert_layers > 0,
               settings.gpus.size() > 1 ? 1 : kGpuGraphs),
      context_(context),
      owner_(new_schedule(kMostReservedPieces)) {}

GpuExecutor::~GpuExecutor() { ggml_backend_sched_synchronize(owner_.get()); }

ggml_backend_sched_ptr GpuExecutor::new_schedule(int tensors) const {
  return ggml_backend_sched_ptr(
      ggml_backend_sched_new(context_.backend_ptrs.data(), context_.backend_buft.data(),
                             static_cast<int>(context_.backend_ptrs.size()), tensors, false, true));
}

ggml_backend_sched_ptr GpuExecutor::schedule_for(const CutGraph& graph) const {
  const ggml_cgraph& nodes = *graph.nodes();
  ggml_backend_sched_ptr schedule = new_schedule(2 * (nodes.n_nodes + nodes.n_leafs));
  ggml_backend_sched_set_copy_callback(schedule.get(), llama_context::sched_copy_experts, &context_);
  for (const auto& [node, backend] : graph.pins())
    ggml_backend_sched_set_tensor_backend(schedule.get(), node, backend);
  return schedule;
}

WorkingMemory GpuExecutor::measure(const CutGraph& graph) const {
  std::vector<std::size_t> bytes(context_.backend_ptrs.size());
  ggml_backend_sched_reserve_size(schedule_for(graph).get(), graph.nodes(), bytes.data());
  return {bytes.front(), bytes.back(), result_bytes(graph)};
}

void GpuExecutor::reserve(WorkingMemory memory, std::size_t row_bytes) {
  const ggml_context_ptr arena(ggml_init(
      {ggml_graph_overhead_custom(kMostReservedPieces, false) + kMostReservedPieces * ggml_tensor_overhead(),
       nullptr, true}));
  ggml_cgraph* ballast = ggml_new_graph_custom(arena.get(), kMostReservedPieces, false);
  const auto add = [&](ggml_backend_t backend, std::size_t bytes) {
    const std::size_t most =
        ggml_backend_buft_get_max_size(ggml_backend_sched_get_buffer_type(owner_.get(), backend));
    for (std::size_t piece = 0; bytes > 0; bytes -= piece) {
      piece = std::min(bytes, most);
      ggml_tensor* tensor = ggml_new_tensor_1d(arena.get(), GGML_TYPE_I8, static_cast<std::int64_t>(piece));
      ggml_backend_sched_set_tensor_backend(owner_.get(), tensor, backend);
      ggml_build_forward_expand(ballast, tensor);
    }
  };
  add(context_.backend_ptrs.front(), memory.device_bytes);
  add(context_.backend_cpu, memory.host_bytes);
  drop_graphs();
  if (!ggml_backend_sched_reserve(owner_.get(), ballast)) report_no_room();
  grow(result_buffer_, memory.result_bytes);
  grow(row_buffer_, row_bytes);
}

bool GpuExecutor::place(Kept& kept) {
  const auto sizes = [&] {
    std::vector<std::size_t> bytes;
    bytes.reserve(context_.backend_ptrs.size());
    for (ggml_backend_t backend : context_.backend_ptrs)
      bytes.push_back(ggml_backend_sched_get_buffer_size(owner_.get(), backend));
    return bytes;
  };
  const std::vector<std::size_t> before = sizes();
  kept.schedule = schedule_for(*kept.graph);
  ggml_backend_sched_borrow_memory(kept.schedule.get(), owner_.get());
  if (!ggml_backend_sched_alloc_graph(kept.schedule.get(), kept.graph->nodes())) {
    drop_graphs();
    report_no_room();
  }
  return sizes() == before;
}

char* GpuExecutor::grow(ggml_backend_buffer_ptr& buffer, std::size_t bytes) const {
  if (!buffer || ggml_backend_buffer_get_size(buffer.get()) < bytes) {
    buffer.reset(ggml_backend_buft_alloc_buffer(context_.backend_buft.back(), bytes));
    if (!buffer)
      throw Error("main memory has no room for {} of results", format_bytes(static_cast<double>(bytes)));
  }
  return static_cast<char*>(ggml_backend_buffer_get_base(buffer.get()));
}

void GpuExecutor::launch(const CutGraph& graph) {
  MILLRACE_CHECK(latest().graph.get() == &graph);
  ggml_backend_sched_t schedule = latest().schedule.get();
  context_.copy_experts.reset();
  check(ggml_backend_sched_graph_compute_async(schedule, graph.nodes()));

  ggml_backend_t gpu = context_.backend_ptrs.front();
  has_taken_inputs_ = ggml_backend_sched_get_n_splits(schedule) == 1 &&
                      !ggml_backend_supports_buft(gpu, context_.backend_buft.back());
  results_.clear();
  char* next = grow(result_buffer_, result_bytes(graph));
  for (ggml_tensor* tensor : graph.results()) {
    if (ggml_is_empty(tensor) || is_in_host(tensor)) {
      results_[tensor] = tensor->data;
      has_taken_inputs_ &= ggml_is_empty(tensor);
      continue;
    }
    ggml_backend_tensor_get_async(gpu, tensor, results_[tensor] = next, 0, ggml_nbytes(tensor));
    next += room_for(tensor);
  }
}

void GpuExecutor::wait() { ggml_backend_sched_synchronize(owner_.get()); }

std::span<float> GpuExecutor::row(const ggml_tensor* tensor, std::int64_t index) {
  const auto values = static_cast<std::size_t>(tensor->ne[0]);
  if (results_.contains(tensor)) return {static_cast<float*>(result(tensor)) + index * values, values};
  char* copy = grow(row_buffer_, tensor->nb[1]);
  ggml_backend_tensor_get(tensor, copy, index * tensor->nb[1], tensor->nb[1]);
  return {reinterpret_cast<float*>(copy), values};
}

}  // namespace millrace::llama
