#pragma once

#include <vector>

#include "cluster/footprint.h"
#include "model/shape.h"

namespace millrace::engine {

// A range of layers that is timed on behalf of all the model's layers of the same kinds.
struct LayerSample {
  LayerRange layers;
  double work = 0;  // The total work of all the model's layers of those kinds that no earlier sample holds.
  double attention = 0;
};

// Chooses the layers to time in place of the whole model. Each sample begins with the kind of layer that has
// the most work still untimed, though the first sample prefers a kind with a growing KV cache. A sample then
// takes the following layers, up to `bytes` of weights. The last layer is avoided, since it brings the head
// and skips the tokens that have no logits. If no other layer has a growing cache, it is timed for its
// attention alone.
std::vector<LayerSample> choose_samples(const model::Shape& shape, const cluster::Footprint& model,
                                        std::uint64_t bytes);

}  // namespace millrace::engine
