#pragma once

#include <unordered_map>

#include "base/group_share.h"
#include "llama-model.h"
#include "llama/anatomy.h"

// A member's share of a model is a model too, with fewer heads, feed-forward columns and rows of vocabulary,
// and llama.cpp builds its graph as it would any other's.
namespace millrace::llama {

// Fills in the anatomy's division, and the splits of the weights that it has.
void describe_division(const llama_model& model, Anatomy& anatomy);

using Cutouts = std::unordered_map<ggml_tensor*, std::pair<const Split*, Cutout>>;

// Shrinks the model's heads and tensors, which must have no memory yet. Returns the tensors that changed.
Cutouts shrink_to_share(llama_model& model, const Anatomy& anatomy, const GroupShare& share);

}  // namespace millrace::llama
