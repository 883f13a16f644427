#pragma once

#include "model/shape.h"

// The sizes that llama.cpp's quantizer would give a model, for planning without such a file.
namespace millrace::model {

// The names of the mixes, such as "q4_k_m", the largest first. The types that Quantization names are not
// included.
std::vector<std::string> gguf_mix_names();

// The shape as quantized in `mix`, which is one of gguf_mix_names(). Matrices in MXFP4 stay so, as they do in
// published files.
Shape in_gguf_mix(const Shape& shape, std::string_view mix);

}  // namespace millrace::model
