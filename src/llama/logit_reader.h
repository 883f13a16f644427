#pragma once

#include <span>
#include <vector>

#include "llama/executor.h"

namespace millrace::llama {

// Hands out the rows of logits of a graph that has been computed.
class LogitReader {
 public:
  LogitReader(const WeightlessModel& model, int vocabulary) : model_(model), vocabulary_(vocabulary) {}

  // For each of the graph's rows of logits, `wanted` has the caller's row that asked for it, or -1, and
  // `temperatures` has the temperature of its shortlist.
  void read(const CutGraph& graph, Executor& executor, std::span<const int> wanted,
            std::span<const float> temperatures, const RowHandler& on_logits);

 private:
  bool gather(const ggml_tensor* logits, const Executor& executor);
  std::span<float> whole_row(const ggml_tensor* logits, Executor& executor, std::size_t row);

  const WeightlessModel& model_;
  std::size_t vocabulary_;
  std::vector<std::vector<float>> others_;  // In a group, each other member's part of every row.
  std::vector<float> joined_;
};

}  // namespace millrace::llama
