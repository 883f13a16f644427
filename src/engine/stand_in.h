#pragma once

#include "engine/weights.h"

namespace millrace::engine {

// Random weights for a model like `real`, cut down to `layers` layers and `vocabulary` tokens. They are
// finite and small, and the types are those that the real sizes imply.
WeightSource stand_in_weights(const model::Shape& real, int layers, int vocabulary);

}  // namespace millrace::engine
