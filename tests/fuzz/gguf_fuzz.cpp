#include "../model/tiny_model.h"
#include "base/error.h"
#include "model/model_file.h"
#include "target.h"

namespace millrace::fuzz {
namespace {

// Weights are never parsed, so an input is only a header, and zeros follow it.
constexpr std::uint64_t kFileBytes = 200'000;

}  // namespace

std::vector<std::string> seeds() {
  std::vector<std::string> all;
  for (const model::Family& family : model::families()) {
    model::TinyModel tiny(family.name);
    tiny.metadata.set_texts("tokenizer.ggml.tokens", {"a", "b", "c", "d", "e"});
    all.push_back(model::encode_gguf_header(tiny.metadata, tiny.tensors));
  }
  return all;
}

void feed(std::string_view bytes) {
  const fs::path path = scratch_file("model.gguf", bytes);
  fs::resize_file(path, kFileBytes);
  const model::ModelFile file(path);
  const LayerRange first{0, 1};
  if (!file.holds(first)) return;
  for (const model::Part& part : file.shape().parts(first)) {
    std::string whole(file.part_bytes(part) + 1, '\0');
    MILLRACE_CHECK(file.read_part(part, 0, whole) == file.part_bytes(part));
  }
}

}  // namespace millrace::fuzz
