#pragma once

#include "model/metadata.h"
#include "model/shape.h"

// A Shape under llama.cpp's GGUF keys.
namespace millrace::model {

// Unchecked, and without what only the tensors tell: the sizes, the vocabulary, the tie, RoPE's factors.
Shape read_shape(const Metadata& metadata);
void write_shape(const Shape& shape, Metadata& metadata);

// The metadata part: the keys of `whole` that read_shape reads, and what it cannot tell.
Metadata metadata_part(const Metadata& whole, const Shape& shape);
Shape read_metadata_part(const Metadata& part);

}  // namespace millrace::model
