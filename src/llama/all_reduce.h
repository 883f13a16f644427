#pragma once

#include <vector>

#include "llama/division.h"
#include "llama/group.h"

namespace millrace::llama {

// A matrix that is divided by columns gives each member one term of its result. Terms pass through
// linear nodes as they are, and are summed over the group where anything else reads them. Rows of a divided
// embedding are summed at once. This adds the nodes that do so. `group` and `cutouts` must outlive the graph.
// Throws Error if one of `outputs` is left a term.
void add_all_reduces(ggml_context* arena, std::vector<ggml_tensor*>& nodes,
                     const std::vector<ggml_tensor*>& outputs, const Cutouts& cutouts, Group& group);

}  // namespace millrace::llama
