#include "../model/tiny_model.h"
#include "base/error.h"
#include "model/model_file.h"
#include "target.h"

namespace millrace::fuzz {
namespace {

// Weights are never parsed, so an input is only a header, and zeros follow it.
constexpr std::uint64_t kFileBytes = 200'000;

model::ModelFile open_model(const fs::path& path, bool as_part) {
  return as_part ? model::ModelFile::from_parts({path}) : model::ModelFile(path);
}

}  // namespace

std::vector<std::string> seeds() {
  std::vector<std::string> all;
  for (const model::Family& family : model::families()) {
    model::TinyModel tiny(family.name);
    tiny.metadata.set_texts("tokenizer.ggml.tokens", {"a", "b", "c", "d", "e"});
    all.push_back(model::encode_gguf_header(tiny.metadata, tiny.tensors));
  }
  const model::ModelFile whole(scratch_file("seed.gguf", model::TinyModel().encode()));
  std::string& metadata = all.emplace_back(whole.part_bytes({}), '\0');
  metadata.resize(whole.read_part({}, 0, metadata));
  return all;
}

void feed(std::string_view bytes) {
  const fs::path path = scratch_file("model.gguf", bytes);
  fs::resize_file(path, kFileBytes);
  const model::ModelFile file = open_model(path, bytes.find("millrace.part") != std::string_view::npos);
  const LayerRange first{0, 1};
  if (!file.holds(first)) return;
  for (const model::Part& part : model::parts_for(file.shape(), first)) {
    std::string whole(file.part_bytes(part) + 1, '\0');
    MILLRACE_CHECK(file.read_part(part, 0, whole) == file.part_bytes(part));
  }
}

}  // namespace millrace::fuzz
