#pragma once

#include "llama/runner.h"
#include "model/shape.h"

// What is timed in place of a model's real weights.
namespace millrace::engine {

// Small random values in each tensor's own type. The shape must outlive it.
llama::ReadWeight random_weights(const model::Shape& shape);

// A model that is all head: the first `vocabulary` rows of the real one's, behind one layer of almost no
// size.
model::Shape head_stand_in(const model::Shape& real, int vocabulary);

// The matrix that turns the last layer's output into logits.
const model::Tensor& head_matrix(const model::Shape& shape);

}  // namespace millrace::engine
