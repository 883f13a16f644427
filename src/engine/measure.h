#pragma once

#include <string>
#include <vector>

#include "engine/engine.h"

namespace millrace::engine {

struct Timing {
  int tokens = 0;
  double seconds = 0;
};

// What a batch costs on one device. Each curve has rising token counts, starting at 1.
struct Costs {
  std::vector<Timing> decode;   // The mean layer; one token of each of this many sequences, with no context.
  std::vector<Timing> prompt;   // One layer; the first tokens of one sequence, their attention included.
  std::vector<Timing> head;     // The output head and sampling, for this many logit rows.
  double decode_context_s = 0;  // Added in each layer for each cached token that a decoding token attends to.
  double prompt_context_s = 0;  // The same for each token of a prompt slice.
  double jitter = 0;            // The standard deviation of a batch's time, as a share of its mean.
};

struct MeasureOptions {
  std::string device = "cpu";
  int threads = 1;
  KvType kv_type = KvType::kAuto;
  double seconds = 1;  // For each kind of layer. One too slow for that gets fewer points.
};

// Times each kind of the model's own layers with random weights, one after another. They are given more
// memory than the processor's caches hold, as a real stage has, but at most about 110 MB or the fewest layers
// that can be cut out.
Costs measure(const model::Shape& shape, const MeasureOptions& options);

// Bytes a second that so many threads read from main memory.
double measure_main_memory(int threads);

// One layer's time for a batch, and the head's, read off the curves. `context` counts cached tokens attended
// to, summed over the tokens.
struct BatchLoad {
  int decode_tokens = 0;
  int prompt_tokens = 0;
  double decode_context = 0;
  double prompt_context = 0;
};
double layer_seconds(const Costs& costs, const BatchLoad& load);
double head_seconds(const Costs& costs, int rows);

}  // namespace millrace::engine
