#pragma once

#include <span>
#include <unordered_map>

#include "llama/liveness.h"

namespace millrace::llama {

// How some nodes use one weight.
struct WeightUse {
  int first = 0;  // The weight's rank among all weights, in order of first use.
  double multiplied_share = 0;
  bool experts = false;
  bool looked_up = false;
  bool viewed = false;
  bool otherwise = false;  // Whether any other kind of operator uses the weight.
};

using WeightUses = std::unordered_map<ggml_tensor*, WeightUse>;

// Adds to `uses` how `nodes` use the model's weights.
void find_weight_uses(std::span<ggml_tensor* const> nodes, const WeightlessModel& model, WeightUses& uses);

}  // namespace millrace::llama
