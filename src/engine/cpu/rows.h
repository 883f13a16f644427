#pragma once

#include <map>
#include <optional>
#include <tuple>

#include "engine/cpu/graph_editor.h"

namespace millrace::engine::cpu {

// What a GLU node does with its two sources, if the kernels can do that.
std::optional<Gating> gating_of(const ggml_tensor* node);

// Takes over the operators that work on one row at a time: norms, activations, rotation and the sum of
// experts.
class RowRewriter {
 public:
  explicit RowRewriter(GraphEditor& graph) : graph_(graph) {}

  void replace_if_known(ggml_tensor* node);

 private:
  void normalise(ggml_tensor* node);
  void rotate(ggml_tensor* node);
  void choose_experts(ggml_tensor* node);
  void weigh_experts(ggml_tensor* node);

  GraphEditor& graph_;
  // The nodes that compute RoPE's angles, keyed by positions, frequency factors and settings.
  std::map<std::tuple<ggml_tensor*, ggml_tensor*, std::array<std::int32_t, GGML_MAX_OP_PARAMS / 4>>,
           ggml_tensor*>
      angles_;
};

}  // namespace millrace::engine::cpu
