#include "import/safetensors.h"

#include <ggml.h>

#include <algorithm>
#include <set>

#include "base/error.h"
#include "base/text.h"
#include "model/config.h"

namespace millrace::import {
namespace {

constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.

std::uint64_t value_bytes(const StoredTensor& tensor) { return tensor.type == "F32" ? 4 : 2; }

}  // namespace

bool StoredTensor::holds_floats() const { return type == "F32" || type == "F16" || type == "BF16"; }

void StoredTensor::read(std::int64_t first_value, std::span<float> out) const {
  const std::uint64_t start = offset + first_value * value_bytes(*this);
  if (type == "F32") return file->read(start, {reinterpret_cast<char*>(out.data()), out.size_bytes()});
  std::vector<std::uint16_t> halves(out.size());
  file->read(start, {reinterpret_cast<char*>(halves.data()), 2 * halves.size()});
  ggml_get_type_traits(type == "F16" ? GGML_TYPE_F16 : GGML_TYPE_BF16)
      ->to_float(halves.data(), out.data(), std::ssize(out));
}

std::vector<StoredTensor> read_safetensors(const fs::path& path) {
  const auto file = std::make_shared<const model::InputFile>(path);
  std::uint64_t header_bytes = 0;
  file->read(0, {reinterpret_cast<char*>(&header_bytes), sizeof header_bytes});
  if (header_bytes > kMaxHeaderBytes) {
    throw InputError(
        "{} is corrupt or not a safetensors file; if it is a Git LFS pointer, run `git lfs pull`",
        file->name());
  }
  const std::uint64_t start = sizeof header_bytes + header_bytes;
  if (start > file->size()) throw InputError("{} is truncated: it ends inside its header", file->name());
  std::string json(header_bytes, '\0');
  file->read(sizeof header_bytes, json);
  const model::Config header(json, file->name() + " (its header)");

  std::vector<StoredTensor> tensors;
  for (const std::string& name : header.keys()) {
    if (name == "__metadata__") continue;
    const model::Config entry = header.section(name);
    StoredTensor tensor{
        .file = file, .name = name, .type = entry.text("dtype"), .dims = entry.integers("shape")};
    const std::vector<std::int64_t> span = entry.integers("data_offsets");
    if (span.size() != 2 || span[0] < 0 || span[1] < span[0]) entry.refuse("data_offsets", "is corrupt");
    if (start + span[1] > file->size()) {
      throw InputError("{} is truncated: it has {} bytes, but tensor {} ends at byte {}; get it again",
                       file->name(), file->size(), printable(name), start + span[1]);
    }
    auto bytes = static_cast<double>(value_bytes(tensor));
    for (const std::int64_t dim : tensor.dims) bytes *= static_cast<double>(std::max<std::int64_t>(dim, 0));
    if (tensor.holds_floats() && bytes != static_cast<double>(span[1] - span[0])) {
      entry.refuse("shape", "does not match its data_offsets: the file is corrupt");
    }
    tensor.offset = start + span[0];
    tensors.push_back(std::move(tensor));
  }
  return tensors;
}

std::vector<std::string> shard_names(const fs::path& index) {
  const model::Config map = model::Config(index).section("weight_map");
  std::set<std::string> names;
  for (const std::string& tensor : map.keys()) {
    const std::string name = map.text(tensor);
    if (name.find('/') != std::string::npos) map.refuse(tensor, "must name a file in the same folder");
    names.insert(name);
  }
  if (names.empty()) throw InputError("{}: weight_map is missing or empty", index.string());
  return {names.begin(), names.end()};
}

std::vector<fs::path> weight_files(const fs::path& folder) {
  if (fs::exists(folder / "model.safetensors")) return {folder / "model.safetensors"};
  std::vector<fs::path> files;
  if (fs::exists(folder / kShardIndex)) {
    for (const std::string& name : shard_names(folder / kShardIndex)) files.push_back(folder / name);
    return files;
  }
  for (const fs::path& path : fs::directory_iterator(folder)) {
    if (path.extension() == ".safetensors" && !path.filename().string().starts_with('.'))
      files.push_back(path);
  }
  if (files.empty()) {
    throw InputError("{} has no .safetensors file; save PyTorch weights again with save_pretrained",
                     folder.string());
  }
  std::ranges::sort(files);
  return files;
}

}  // namespace millrace::import
