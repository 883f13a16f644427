#pragma once

#include "engine/cpu/graph_editor.h"

namespace millrace::engine::cpu {

inline bool takes_delta_rule(std::int64_t size) { return size % kGroup == 0 && size <= kMostDeltaSize; }

// Takes over a node of the gated delta rule, and has it update the cache in place. The states then have the
// kernel's layout, so either all of a model's such nodes are taken, in every batch, or none.
void replace_delta_rule(GraphEditor& graph, ggml_tensor* node);

// Takes over a convolution over time, with the joining of its history and its input that comes before it.
void replace_convolution(GraphEditor& graph, ggml_tensor* node);

}  // namespace millrace::engine::cpu
