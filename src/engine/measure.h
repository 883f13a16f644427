#pragma once

#include <string>
#include <vector>

#include "engine/engine.h"

namespace millrace::engine {

// One point of a cost curve: the time that a batch of this many tokens takes.
struct Timing {
  int tokens = 0;
  double seconds = 0;
};

// What a batch costs on one device. Each curve has rising token counts, starting at 1.
struct Costs {
  // The mean layer's time for one token of each of `tokens` sequences, with no context.
  std::vector<Timing> decode;
  // One layer's time for the first `tokens` tokens of one sequence, attention included.
  std::vector<Timing> prompt;
  std::vector<Timing> head;  // The time of the output head and sampling, for `tokens` logit rows.
  // Seconds added in each layer for each cached token that a decode token attends to.
  double decode_context_s = 0;
  // Seconds added in each layer for each cached token that a token of a prefill chunk attends to.
  double prompt_context_s = 0;
  double jitter = 0;  // The standard deviation of a batch's time, as a share of its mean.
};

struct MeasureOptions {
  std::string device = "cpu";
  int threads = 1;
  KvType kv_type = KvType::kAuto;
  // The time allowed for each kind of layer. A kind that is too slow for this gets fewer points.
  double seconds = 1;
};

// Times each kind of the model's own layers with random weights, one kind after another. The timed layers
// take more memory than the processor's caches hold, as a real stage does, but at most about 110 MB on a CPU,
// or else the fewest layers that can be cut out.
Costs measure(const model::Shape& shape, const MeasureOptions& options);

// Measures the bytes per second that `threads` threads together read from main memory.
double measure_main_memory(int threads);

// The output head's time for so many rows, read off its curve.
double head_seconds(const Costs& costs, int rows);

}  // namespace millrace::engine
