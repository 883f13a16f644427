#pragma once

#include <vector>

#include "llama/group.h"
#include "llama/tensor_split.h"

namespace millrace::llama {

// Adds a group's all-reduce nodes to a graph. A matrix that is split by columns gives each member a partial
// sum of its result. Partial sums pass through linear nodes as they are, and are all-reduced where any other
// node reads them. Rows of a split embedding are all-reduced at once. `group` and `cutouts` must outlive the
// graph. Throws Error if one of `outputs` is left a partial sum.
void add_all_reduces(ggml_context* arena, std::vector<ggml_tensor*>& nodes,
                     const std::vector<ggml_tensor*>& outputs, const Shards& shards, Group& group);

}  // namespace millrace::llama
