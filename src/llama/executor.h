#pragma once

#include <ggml-cpp.h>

#include <functional>
#include <list>
#include <memory>
#include <span>

#include "llama/cut_graph.h"

namespace millrace::llama {

// Keeps graphs for reuse, gives them working memory and computes them. Calls throw Error if the device fails.
class Executor {
 public:
  Executor(llama_context& context, ggml_backend_dev_t gpu, int threads);

  // The latest graph that `fits`, or else a new one.
  CutGraph& prepare(const std::function<bool(CutGraph&)>& fits,
                    const std::function<std::unique_ptr<CutGraph>()>& make);
  void compute(const CutGraph& graph, bool many_tokens);
  // In main memory, until the next call.
  std::span<float> logits(const CutGraph& graph);

 private:
  llama_context& context_;
  ggml_backend_dev_t gpu_;
  std::shared_ptr<ggml_threadpool> threads_;
  ggml_gallocr_ptr allocator_;                   // On the CPU. A GPU needs llama.cpp's scheduler.
  std::list<std::unique_ptr<CutGraph>> graphs_;  // The latest first.
  ggml_backend_buffer_ptr logits_;
};

}  // namespace millrace::llama
