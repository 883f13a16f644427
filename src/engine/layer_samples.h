#pragma once

#include <vector>

#include "cluster/footprint.h"
#include "model/shape.h"

namespace millrace::engine {

struct LayerSample {
  LayerRange layers;
  double work = 0;  // Of all the model's layers of the kinds that it is the first to hold.
  double attention = 0;
};

// Layers that stand for the model. Each sample begins with the kind that has the most work still untimed, a
// growing cache coming first, and takes the layers that follow up to `bytes`. The last layer is shunned,
// since it brings the head and skips the tokens that have no logits.
std::vector<LayerSample> choose_samples(const model::Shape& shape, const cluster::Footprint& model,
                                        std::uint64_t bytes);

}  // namespace millrace::engine
