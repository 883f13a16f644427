#include "import/checkpoint.h"
#include "tiny_checkpoint.h"

// The first byte picks the file of a checkpoint that the other bytes replace.
namespace millrace::fuzz {

std::vector<std::string> seeds() {
  std::vector<std::string> all;
  for (const auto& [name, bytes] : tiny_checkpoint()) all.push_back(static_cast<char>(all.size()) + bytes);
  return all;
}

void feed(std::string_view bytes) {
  static const Files kSound = tiny_checkpoint();
  if (bytes.empty()) return;
  Files files = kSound;
  auto& [name, content] = files[static_cast<unsigned char>(bytes[0]) % files.size()];
  content = bytes.substr(1);
  const fs::path folder = save_checkpoint(files);
  if (name == "tokenizer.model") fs::remove(folder / "tokenizer.json");

  const import::Conversion conversion = import::convert_checkpoint(folder, "tiny", model::Quantization::kF16);
  for (std::size_t i = 0; i < conversion.tensors.size(); ++i) {
    const model::Dims& dims = conversion.tensors[i].dims;
    std::vector<float> values(dims[0] * dims[1] * dims[2]);
    std::get<import::ValueSource>(conversion.sources[i])(0, values);
  }
}

}  // namespace millrace::fuzz
