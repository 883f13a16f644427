#pragma once

#include "llama/runner.h"
#include "model/shape.h"

// What is timed in place of a model's real weights.
namespace millrace::engine {

// Gives weights of small random values, in each tensor's own type. `shape` must outlive the returned
// function.
llama::ReadWeight random_weights(const model::Shape& shape);

// Makes a model for timing the output head: the first `vocabulary` rows of the real head, after one tiny
// layer.
model::Shape head_stand_in(const model::Shape& real, int vocabulary);

// The matrix that turns the last layer's output into logits.
const model::Tensor& head_matrix(const model::Shape& shape);

}  // namespace millrace::engine
