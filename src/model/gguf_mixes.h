#pragma once

#include "model/shape.h"

// The sizes that llama.cpp's quantizer would give a model, for planning without such a file.
namespace millrace::model {

// "q4_k_m" and the like, the largest first. They do not include what Quantization names.
std::vector<std::string> gguf_mix_names();

// `mix` is one of those names. Matrices in MXFP4 stay so, as they do in published files.
Shape in_gguf_mix(const Shape& shape, std::string_view mix);

}  // namespace millrace::model
