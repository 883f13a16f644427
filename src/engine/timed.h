#pragma once

#include <functional>
#include <memory>

#include "engine/engine.h"

namespace millrace::engine {

struct TimedOptions {
  LayerRange layers;
  int model_layers = 0;
  std::vector<int> row_values;  // At each of its layers and the one after; may be less than the model's.
  int vocabulary = 0;           // Of the logits it gives; may be less than the model's.
  int kv_blocks = 0;
  int sequences = kMaxStageSequences;
  std::function<double(std::span<const Entry> batch)> batch_seconds;
};

// For rehearsing a plan: counts KV as a real engine does, computes nothing, and makes each run() last as long
// as `batch_seconds` says. Its text is meaningless, and kernels() says that it is timed.
std::unique_ptr<Engine> make_timed(TimedOptions options);

}  // namespace millrace::engine
