#include "llama/executor.h"

#include <algorithm>

#include "base/error.h"
#include "llama/memory_kinds.h"
#include "llama/runtime.h"

namespace millrace::llama {
namespace {

// How many graphs a CPU keeps. The batches in flight differ a little in size, and take turns.
constexpr std::size_t kCpuGraphs = 8;
// A batch size that passes soon is not worth a graph. After this many runs in oversized graphs, the next
// batch gets its own.
constexpr int kMostLooseRuns = 8;

class CpuExecutor final : public Executor {
 public:
  // Idle threads sleep at once, so that the network thread and side tasks can use their cores.
  CpuExecutor(llama_context& context, int threads)
      : Executor(context, threads, false, kCpuGraphs),
        backend_(context.backend_cpu),
        allocator_(ggml_gallocr_new(ggml_backend_dev_buffer_type(lazy_host_device()))) {}

  void launch(const CutGraph& graph) override { check(ggml_backend_graph_compute(backend_, graph.nodes())); }
  void wait() override {}
  [[nodiscard]] bool has_taken_inputs() const override { return false; }
  [[nodiscard]] void* result(const ggml_tensor* tensor) const override { return tensor->data; }
  std::span<float> row(const ggml_tensor* tensor, std::int64_t index) override {
    return {static_cast<float*>(tensor->data) + index * tensor->ne[0],
            static_cast<std::size_t>(tensor->ne[0])};
  }

 private:
  bool place(Kept& kept) override {
    const std::size_t before = ggml_gallocr_get_buffer_size(allocator_.get(), 0);
    if (!ggml_gallocr_reserve(allocator_.get(), kept.graph->nodes()) ||
        !ggml_gallocr_alloc_graph(allocator_.get(), kept.graph->nodes())) {
      drop_graphs();
      report_no_room();
    }
    return ggml_gallocr_get_buffer_size(allocator_.get(), 0) == before;
  }

  ggml_backend_t backend_;
  ggml_gallocr_ptr allocator_;
};

}  // namespace

Executor::Executor(llama_context& context, int threads, bool spins, std::size_t most_graphs)
    : most_graphs_(most_graphs) {
  ggml_backend_dev_t cpu = ggml_backend_get_device(context.backend_cpu);
  ggml_threadpool_params params = ggml_threadpool_params_default(threads);
  if (!spins) params.poll = 0;
  const auto start =
      backend_function<ggml_threadpool* (*)(ggml_threadpool_params*)>(cpu, "ggml_threadpool_new");
  threads_.reset(start(&params), backend_function<void (*)(ggml_threadpool*)>(cpu, "ggml_threadpool_free"));
  backend_function<ggml_backend_set_n_threads_t>(cpu, "ggml_backend_set_n_threads")(context.backend_cpu,
                                                                                    threads);
  backend_function<void (*)(ggml_backend_t, ggml_threadpool*)>(cpu, "ggml_backend_cpu_set_threadpool")(
      context.backend_cpu, threads_.get());
}

CutGraph* Executor::find(int entry, Microbatch& batch) {
  std::vector<std::list<Kept>::iterator> candidates;
  for (auto kept = graphs_.begin(); kept != graphs_.end(); ++kept) {
    if (kept->graph->shape().tokens >= std::ssize(batch.rows())) candidates.push_back(kept);
  }
  std::ranges::stable_sort(candidates, {}, [](auto kept) {
    const BatchShape& shape = kept->graph->shape();
    return std::tuple(shape.tokens, shape.pairs(), shape.outputs);
  });
  const auto fits = [&](auto kept) { return kept->graph->fits(entry, batch); };
  auto found = std::ranges::find_if(candidates, fits);
  if (found == candidates.end() && loose_runs_ < kMostLooseRuns) {
    batch.loosen();
    found = std::ranges::find_if(candidates, fits);
    ++loose_runs_;
  }
  if (found == candidates.end()) {
    loose_runs_ = 0;
    return nullptr;
  }
  graphs_.splice(graphs_.begin(), graphs_, *found);
  return graphs_.front().graph.get();
}

CutGraph& Executor::keep(std::unique_ptr<CutGraph> graph) {
  if (graphs_.size() == most_graphs_) graphs_.pop_back();
  Kept kept{std::move(graph)};
  if (!place(kept)) graphs_.clear();
  return *graphs_.emplace_front(std::move(kept)).graph;
}

void Executor::report_no_room() {
  throw Error("there is no room for a batch's working memory: {}", take_logged_error());
}

void Executor::check(ggml_status status) {
  if (status != GGML_STATUS_SUCCESS)
    throw Error("{}: {}", ggml_status_to_string(status), take_logged_error());
}

std::unique_ptr<Executor> cpu_executor(llama_context& context, int threads) {
  return std::make_unique<CpuExecutor>(context, threads);
}

}  // namespace millrace::llama
