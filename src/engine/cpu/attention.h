#pragma once

#include "engine/cpu/graph_editor.h"
#include "llama/graph_rewriter.h"

namespace millrace::engine::cpu {

// Replaces a flash attention node with Millrace's kernel, if the node's mask is one that `visibilities`
// describes.
void replace_attention(GraphEditor& graph, ggml_tensor* node, const llama::Visibilities& visibilities);

}  // namespace millrace::engine::cpu
