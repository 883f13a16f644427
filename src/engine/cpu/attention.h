#pragma once

#include "engine/cpu/graph_editor.h"
#include "llama/tuning.h"

namespace millrace::engine::cpu {

// Takes over a node of flash attention, if its mask is one that `visibilities` stands for.
void replace_attention(GraphEditor& graph, ggml_tensor* node, const llama::Visibilities& visibilities);

}  // namespace millrace::engine::cpu
