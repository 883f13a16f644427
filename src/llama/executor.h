#pragma once

#include <ggml-cpp.h>

#include <functional>
#include <list>
#include <memory>
#include <span>

#include "llama/cut_graph.h"

namespace millrace::llama {

// Keeps graphs for reuse, in one working memory, and computes them. Calls throw Error if the device fails.
class Executor {
 public:
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;
  virtual ~Executor() = default;

  // Returns the kept graph that fits the batch with the least padding, or null if none fits.
  CutGraph* find(int entry, Microbatch& batch);
  // Keeps the graph and gives it memory. Other graphs may be dropped, so none may be running.
  CutGraph& keep(std::unique_ptr<CutGraph> graph);

  // Starts computing the graph, and may return before it is done. Call wait() before the next launch.
  virtual void launch(const CutGraph& graph) = 0;
  virtual void wait() = 0;
  // Whether another graph's inputs may be set while the last one launched is running.
  [[nodiscard]] virtual bool has_taken_inputs() const = 0;

  // result() and row() give data in main memory, valid from wait() until the next launch. result() takes one
  // of the graph's results(). A row is also invalidated by the next call of row().
  [[nodiscard]] virtual void* result(const ggml_tensor* tensor) const = 0;
  virtual std::span<float> row(const ggml_tensor* tensor, std::int64_t index) = 0;

 protected:
  struct Kept {
    std::unique_ptr<CutGraph> graph;
    ggml_backend_sched_ptr schedule;  // On a GPU.
  };

  // `spins` keeps idle threads awake for a moment.
  Executor(llama_context& context, int threads, bool spins, std::size_t most_graphs);

  // Allocates the graph's tensors, and returns whether the working memory stayed where it was.
  virtual bool place(Kept& kept) = 0;
  [[noreturn]] static void report_no_room();
  static void check(ggml_status status);
  [[nodiscard]] const Kept& latest() const { return graphs_.front(); }
  void drop_graphs() { graphs_.clear(); }

 private:
  std::shared_ptr<ggml_threadpool> threads_;
  std::size_t most_graphs_;
  // How many batches have been allowed an oversized graph since the last new graph was built.
  int loose_runs_ = 0;
  std::list<Kept> graphs_;  // The most recently used graph comes first.
};

std::unique_ptr<Executor> cpu_executor(llama_context& context, int threads);

}  // namespace millrace::llama
