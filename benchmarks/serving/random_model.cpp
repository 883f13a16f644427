// Usage: random_model SHAPE OUT.gguf [QUANTIZATION [LAYERS [PATTERN=TYPE...]]]
// Writes a built-in shape with random weights and llama.cpp's tokenizer for tests. Its text means nothing.
// With fewer layers the vocabulary shrinks too, so that the head keeps its share of the work. A quantized
// matrix gets the ggml type of the first pattern that is found in its name. SHAPE+mtp has an MTP layer too.
#include <algorithm>
#include <format>
#include <iostream>
#include <regex>

#include "base/error.h"
#include "engine/stand_in.h"
#include "model/gguf.h"

namespace millrace {
namespace {

void keep_layers(model::Shape& shape, int layers) {
  const int vocabulary = shape.vocabulary * layers / shape.layers / 64 * 64;
  std::erase_if(shape.tensors, [&](const model::Tensor& tensor) {
    return tensor.name.starts_with("blk.") && std::stoi(tensor.name.substr(4)) >= layers;
  });
  for (model::Tensor& tensor : shape.tensors) {
    if (tensor.dims[1] == shape.vocabulary)
      tensor = model::make_tensor(tensor.name, tensor.type, {tensor.dims[0], vocabulary, 1, 1});
  }
  const std::string architecture = shape.keys.text("general.architecture");
  shape.keys.set_integer(architecture + ".block_count", shape.layers = layers);
  shape.keys.set_integer(architecture + ".vocab_size", shape.vocabulary = vocabulary);
}

// It is like the last layer, behind a matrix that joins a token's embedding to a state.
void add_mtp_layer(model::Shape& shape) {
  const std::string architecture = shape.keys.text("general.architecture");
  const std::string last = std::format("blk.{}.", shape.layers - 1);
  const std::string own = std::format("blk.{}.", shape.layers);
  for (const model::Tensor& tensor : std::vector(shape.tensors)) {
    if (tensor.name.starts_with(last))
      shape.tensors.push_back(
          model::make_tensor(own + tensor.name.substr(last.size()), tensor.type, tensor.dims));
  }
  const std::int64_t width = shape.traits.width;
  shape.tensors.push_back(
      model::make_tensor(own + "nextn.eh_proj.weight", GGML_TYPE_Q8_0, {2 * width, width, 1, 1}));
  for (const char* norm : {"enorm", "hnorm", "shared_head_norm"})
    shape.tensors.push_back(
        model::make_tensor(std::format("{}nextn.{}.weight", own, norm), GGML_TYPE_F32, {width, 1, 1, 1}));
  std::ranges::sort(shape.tensors, {}, &model::Tensor::name);
  shape.keys.set_integer(architecture + ".block_count", shape.layers + 1);
  shape.keys.set_integer(architecture + ".nextn_predict_layers", 1);
}

void retype(model::Shape& shape, const std::string& rule) {
  const std::size_t sign = rule.rfind('=');
  const std::regex pattern(rule.substr(0, sign));
  int type = 0;
  while (type < GGML_TYPE_COUNT &&
         model::weight_type_info(type).value_or(model::TypeInfo{}).name != rule.substr(sign + 1))
    ++type;
  if (type == GGML_TYPE_COUNT) throw InputError("{} names no ggml type", rule);
  for (model::Tensor& tensor : shape.tensors) {
    if (ggml_is_quantized(static_cast<ggml_type>(tensor.type)) && std::regex_search(tensor.name, pattern))
      tensor = model::make_tensor(tensor.name, type, tensor.dims);
  }
}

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
    if (argc < 3)
      throw InputError("usage: random_model SHAPE OUT.gguf [QUANTIZATION [LAYERS [PATTERN=TYPE...]]]");
    const std::string_view name = argv[1];
    auto shape =
        model::builtin_shape(name.substr(0, name.find("+mtp")),
                             argc > 3 ? std::optional(model::parse_quantization(argv[3])) : std::nullopt);
    if (!shape) throw InputError("{} is not a built-in shape", argv[1]);
    if (argc > 4) keep_layers(*shape, std::stoi(argv[4]));
    if (name.ends_with("+mtp")) add_mtp_layer(*shape);
    for (int rule = argc - 1; rule > 4; --rule) retype(*shape, argv[rule]);
    write_model(*shape, argv[2]);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}
