#pragma once

#include <unordered_map>

#include "llama/executor.h"

namespace millrace::llama {

struct WorkingMemory {
  std::size_t device_bytes = 0;
  std::size_t host_bytes = 0;    // For the inputs, and for whatever the CPU computes.
  std::size_t result_bytes = 0;  // For the copies of a graph's results, in main memory.
};

// Each graph has one of ggml's schedulers, which places its nodes and copies what crosses between back ends.
// CUDA replays a graph that comes again unchanged, in one call.
class GpuExecutor final : public Executor {
 public:
  GpuExecutor(llama_context& context, const Settings& settings);
  GpuExecutor(const GpuExecutor&) = delete;
  GpuExecutor& operator=(const GpuExecutor&) = delete;
  ~GpuExecutor() override;

  // Returns the working memory that `graph` needs. The graph cannot be run afterwards.
  [[nodiscard]] WorkingMemory measure(const CutGraph& graph) const;
  // Reserves `memory`, so that graphs that need no more allocate nothing. `row_bytes` is the size of the
  // buffer for row().
  void reserve(WorkingMemory memory, std::size_t row_bytes);

  void launch(const CutGraph& graph) override;
  void wait() override;
  [[nodiscard]] bool has_taken_inputs() const override { return has_taken_inputs_; }
  [[nodiscard]] void* result(const ggml_tensor* tensor) const override { return results_.at(tensor); }
  std::span<float> row(const ggml_tensor* tensor, std::int64_t index) override;

 private:
  [[nodiscard]] ggml_backend_sched_ptr new_schedule(int tensors) const;
  [[nodiscard]] ggml_backend_sched_ptr schedule_for(const CutGraph& graph) const;
  bool place(Kept& kept) override;
  // Makes `buffer` at least `bytes` of pinned memory, and returns its start.
  char* grow(ggml_backend_buffer_ptr& buffer, std::size_t bytes) const;

  llama_context& context_;
  // The scheduler that owns the working memory, which the others borrow. It has no graph.
  ggml_backend_sched_ptr owner_;
  ggml_backend_buffer_ptr result_buffer_;
  ggml_backend_buffer_ptr row_buffer_;
  std::unordered_map<const ggml_tensor*, void*> results_;
  bool has_taken_inputs_ = false;
};

}  // namespace millrace::llama
