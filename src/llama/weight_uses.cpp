#include "llama/weight_uses.h"

namespace millrace::llama {

void find_weight_uses(std::span<ggml_tensor* const> nodes, const WeightlessModel& model, WeightUses& uses) {
  for (const ggml_tensor* node : nodes) {
    for (int i = 0; i < GGML_MAX_SRC; ++i) {
      ggml_tensor* source = node->src[i];
      if (source == nullptr || !model.layer_of(storage_of(source))) continue;
      WeightUse& use = uses.try_emplace(storage_of(source), static_cast<int>(uses.size())).first->second;
      if (is_view(node)) {
        use.viewed = true;
      } else if (i == 0 && node->op == GGML_OP_MUL_MAT) {
        use.multiplied_share = 1;
      } else if (i == 0 && node->op == GGML_OP_MUL_MAT_ID) {
        use.multiplied_share = static_cast<double>(node->src[2]->ne[0]) / static_cast<double>(source->ne[2]);
        use.experts = true;
      } else {
        (i == 0 && node->op == GGML_OP_GET_ROWS ? use.looked_up : use.otherwise) = true;
      }
    }
  }
}

}  // namespace millrace::llama
