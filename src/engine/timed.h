#pragma once

#include <functional>
#include <memory>

#include "engine/engine.h"

namespace millrace::engine {

struct TimedOptions {
  LayerRange layers;
  int model_layers = 0;
  // Activation floats per token before each held layer and after the last. They may be fewer than the
  // model's.
  std::vector<int> row_values;
  int vocabulary = 0;  // The length of a row of logits, which may be less than the model's vocabulary.
  int kv_blocks = 0;
  int sequences = kMaxStageSequences;
  std::function<double(std::span<const BatchEntry> batch)> batch_seconds;
};

// For rehearsing a plan: counts KV as a real engine does, computes nothing, and makes each run() last as long
// as `batch_seconds` says. Its text is meaningless, and kernels() says that it is timed.
std::unique_ptr<Engine> make_timed(TimedOptions options);

}  // namespace millrace::engine
