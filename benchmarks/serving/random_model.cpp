// Usage: random_model SHAPE OUT.gguf [QUANTIZATION]
// Writes a built-in shape with random weights and llama.cpp's tokenizer for tests. Its text means nothing.
#include <format>
#include <iostream>

#include "base/error.h"
#include "engine/stand_in.h"
#include "model/gguf.h"

namespace millrace {
namespace {

void write_model(const model::Shape& shape, const fs::path& path) {
  model::Metadata keys = shape.keys;
  std::vector<std::string> tokens(shape.vocabulary);
  for (std::size_t i = 0; i < tokens.size(); ++i) tokens[i] = std::format("t{}", i);
  keys.set_text("tokenizer.ggml.model", "test");
  keys.set_texts("tokenizer.ggml.tokens", tokens);
  std::vector<model::Tensor> tensors = shape.tensors;
  AtomicFile file(path);
  file.write(encode_gguf_header(keys, tensors));
  const llama::ReadWeight read = engine::random_weights(shape);
  std::string chunk;
  for (const model::Tensor& tensor : tensors) {
    for (std::uint64_t offset = 0; offset < model::padded(tensor.bytes); offset += chunk.size()) {
      chunk.resize(std::min(model::kChunkBytes, model::padded(tensor.bytes) - offset));
      read(tensor.name, offset, chunk);
      file.write(chunk);
    }
  }
  file.commit();
}

}  // namespace
}  // namespace millrace

int main(int argc, char** argv) {
  using namespace millrace;
  try {
    if (argc < 3) throw InputError("usage: random_model SHAPE OUT.gguf [QUANTIZATION]");
    const auto shape = model::builtin_shape(
        argv[1], argc > 3 ? std::optional(model::parse_quantization(argv[3])) : std::nullopt);
    if (!shape) throw InputError("{} is not a built-in shape", argv[1]);
    write_model(*shape, argv[2]);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}
