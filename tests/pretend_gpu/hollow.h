#pragma once

#include <ggml.h>

// What a device that computes nothing does instead.
namespace pretend {

// How long an H100 might take for the node, from the bytes that it reads and the products that it sums.
double seconds_for(const ggml_tensor& node);

// Fills `to` with whole rows that the tensor might have. Logits follow Zipf's law, with an exponent of 2.
void make_up(const ggml_tensor& tensor, void* to, std::size_t bytes);

}  // namespace pretend
