#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "model/input_file.h"
#include "model/metadata.h"
#include "model/tensors.h"

// The GGUF container. ggml's own reader aborts on some bad files and only logs why it refuses the others, and
// the bytes of a part must not change with ggml's version; hence this small reader and writer.
namespace millrace::model {

struct GgufHeader {
  Metadata metadata;
  std::vector<Tensor> tensors;
};

// Throws InputError unless the header is sound and the file holds all the tensors that it lists.
GgufHeader read_gguf_header(const InputFile& file);

// The bytes that come before the first tensor, and each tensor's offset. Tensors follow in order, each filled
// with zeros up to its padded size.
std::string encode_gguf_header(const Metadata& metadata, std::vector<Tensor>& tensors);

constexpr std::uint64_t padded(std::uint64_t bytes, std::uint64_t alignment = 32) {
  return (bytes + alignment - 1) / alignment * alignment;
}

// All the names of a split model, given one: NAME-00001-of-00003.gguf and so on. Otherwise just `name`.
std::vector<std::string> split_names(const std::string& name);

}  // namespace millrace::model
