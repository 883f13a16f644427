#pragma once

#include <unordered_map>

#include "base/group_share.h"
#include "llama-model.h"
#include "llama/graph_traits.h"

// A member's share of a model is a model too, with fewer heads, feed-forward columns and rows of vocabulary,
// and llama.cpp builds its graph as it would any other's.
namespace millrace::llama {

// Fills in `traits.tensor_split`, and the split of each weight in `traits.weights`.
void describe_tensor_split(const llama_model& model, GraphTraits& traits);

// For each tensor that a group splits, the rule for splitting it and this member's shard.
using Shards = std::unordered_map<ggml_tensor*, std::pair<const Split*, Shard>>;

// Shrinks the model's heads and tensors, which must have no memory yet. Returns the tensors that changed.
Shards shrink_to_share(llama_model& model, const GraphTraits& traits, const GroupShare& share);

}  // namespace millrace::llama
