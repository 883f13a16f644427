#include "model/model_file.h"

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "model/digest.h"
#include "model/gguf.h"
#include "model/shape_metadata.h"
#include "model/tokenizer_check.h"
#include "model/types.h"

namespace millrace::model {
namespace {

// Part of the key of remembered hashes: raise it when the bytes of any part change.
constexpr int kHashesVersion = 1;

// Where things are in the GGUF file that a part is sent as.
struct PartLayout {
  std::vector<const Tensor*> tensors;
  std::string header;
  std::vector<std::uint64_t> offsets;
  std::uint64_t bytes = 0;
};

}  // namespace

struct ModelFile::Contents {
  std::vector<fs::path> paths;
  std::vector<InputFile> files;
  Metadata metadata;
  Shape shape;
  std::vector<Tensor> tensors;  // In order of name, once indexed.
  std::map<Part, PartLayout> parts;

  Metadata add_file(const fs::path& path) {
    GgufHeader header = read_gguf_header(files.emplace_back(path));
    for (Tensor& tensor : header.tensors) {
      tensor.file = paths.size();
      tensors.push_back(std::move(tensor));
    }
    paths.push_back(path);
    return std::move(header.metadata);
  }

  void add_splits(const fs::path& gguf) {
    const std::vector<std::string> names = split_names(gguf.string());
    for (const std::string& name : names) {
      Metadata own = add_file(name);
      const int count = std::max(own.integer("split.count", 1), 1);
      if (count != std::ssize(names) || own.integer("split.no", 0) != std::ssize(paths) - 1) {
        throw InputError(
            "{} is one of {} files of a split model, which must keep their names, as in "
            "model-00001-of-{:05}.gguf",
            name, count, count);
      }
      if (paths.size() == 1) metadata = std::move(own);
    }
  }

  // What the metadata leaves to the tensors.
  void complete_shape() {
    const auto named = [&](std::string_view name) { return std::ranges::find(tensors, name, &Tensor::name); };
    const auto embedding = named("token_embd.weight");
    if (embedding == tensors.end())
      throw InputError("{}: tensor token_embd.weight is missing", metadata.file());
    shape.vocabulary = static_cast<int>(std::min<std::int64_t>(embedding->dims[1], 1 << 30));
    shape.tied_head = named("output.weight") == tensors.end();
    const auto factors = named("rope_freqs.weight");
    if (factors == tensors.end()) return;
    if (factors->type != kF32 || factors->bytes > kChunkBytes) {
      throw InputError("{}: tensor rope_freqs.weight must be a short f32 vector", metadata.file());
    }
    shape.rope.frequency_factors.resize(factors->bytes / sizeof(float));
    files[factors->file].read(factors->offset,
                              {reinterpret_cast<char*>(shape.rope.frequency_factors.data()), factors->bytes});
    tensors.erase(factors);
  }

  void index_parts() {
    std::ranges::sort(tensors, {}, &Tensor::name);
    if (const auto twice = std::ranges::adjacent_find(tensors, {}, &Tensor::name); twice != tensors.end()) {
      throw InputError("{}: tensor {} is there twice", paths[twice->file].string(), printable(twice->name));
    }
    // check_part refuses a name that belongs to no part, wherever it is put.
    for (const Tensor& tensor : tensors)
      parts[part_of(tensor.name).value_or(Part{})].tensors.push_back(&tensor);
    for (const auto& [part, layout] : parts) check_part(shape, part, layout.tensors, metadata.file());
  }

  void lay_out_parts() {
    parts.try_emplace(Part{});
    for (auto& [part, layout] : parts) {
      std::vector<Tensor> placed;
      placed.reserve(layout.tensors.size());
      for (const Tensor* tensor : layout.tensors) placed.push_back(*tensor);
      layout.header =
          encode_gguf_header(part == Part{} ? metadata_part(metadata, shape) : Metadata(), placed);
      layout.bytes =
          placed.empty() ? layout.header.size() : placed.back().offset + padded(placed.back().bytes);
      for (const Tensor& tensor : placed) layout.offsets.push_back(tensor.offset);
    }
  }

  [[nodiscard]] const PartLayout& layout(Part part) const {
    const auto found = parts.find(part);
    if (found == parts.end()) throw InputError("{} has no {}", metadata.file(), part.name());
    return found->second;
  }
};

ModelFile::ModelFile(std::shared_ptr<const Contents> contents) : contents_(std::move(contents)) {}

ModelFile::ModelFile(const fs::path& gguf) {
  auto contents = std::make_shared<Contents>();
  Shape& shape = contents->shape;
  contents->add_splits(gguf);
  shape = read_shape(contents->metadata);
  contents->complete_shape();
  check_dimensions(shape, contents->metadata.file());
  for (const Part& part : parts_for(shape, {0, shape.layers})) contents->parts.try_emplace(part);
  contents->index_parts();
  check_tokenizer(contents->metadata, shape.vocabulary);
  measure_weights(shape, contents->tensors);
  contents->lay_out_parts();
  contents_ = std::move(contents);
}

ModelFile ModelFile::from_parts(const std::vector<fs::path>& parts) {
  auto contents = std::make_shared<Contents>();
  for (const fs::path& path : parts) {
    if (Metadata own = contents->add_file(path); !own.values().empty()) contents->metadata = std::move(own);
  }
  if (contents->metadata.values().empty()) throw InputError("the model's metadata is not among its parts");
  contents->shape = read_metadata_part(contents->metadata);
  contents->index_parts();
  contents->lay_out_parts();
  return ModelFile(std::shared_ptr<const Contents>(std::move(contents)));
}

const Shape& ModelFile::shape() const { return contents_->shape; }
const Metadata& ModelFile::metadata() const { return contents_->metadata; }
const std::vector<fs::path>& ModelFile::files() const { return contents_->paths; }
const std::vector<Tensor>& ModelFile::tensors() const { return contents_->tensors; }
std::vector<const Tensor*> ModelFile::tensors(Part part) const { return contents_->layout(part).tensors; }
std::uint64_t ModelFile::part_bytes(Part part) const { return contents_->layout(part).bytes; }

std::string ModelFile::identity() const {
  std::string identity;
  for (const InputFile& file : contents_->files) identity += file.identity() + '\n';
  return identity;
}

bool ModelFile::holds(LayerRange range) const {
  if (range.begin < 0 || range.end > shape().layers) return false;
  return std::ranges::all_of(parts_for(shape(), range),
                             [&](Part part) { return contents_->parts.contains(part); });
}

const Tensor* ModelFile::find(std::string_view name) const {
  const auto found = std::ranges::lower_bound(
      tensors(), name, {}, [](const Tensor& tensor) -> std::string_view { return tensor.name; });
  return found != tensors().end() && found->name == name ? &*found : nullptr;
}

void ModelFile::read(const Tensor& tensor, std::uint64_t offset, std::span<char> out) const {
  MILLRACE_CHECK(offset <= tensor.bytes && out.size() <= tensor.bytes - offset);
  contents_->files.at(tensor.file).read(tensor.offset + offset, out);
}

std::size_t ModelFile::read_part(Part part, std::uint64_t offset, std::span<char> out) const {
  const PartLayout& layout = contents_->layout(part);
  if (offset >= layout.bytes) return 0;
  out = out.first(std::min<std::uint64_t>(out.size(), layout.bytes - offset));
  std::ranges::fill(out, 0);
  if (offset < layout.header.size()) layout.header.copy(out.data(), out.size(), offset);
  for (std::size_t i = 0; i < layout.tensors.size(); ++i) {
    const std::uint64_t begin = std::max(offset, layout.offsets[i]);
    const std::uint64_t end =
        std::min<std::uint64_t>(offset + out.size(), layout.offsets[i] + layout.tensors[i]->bytes);
    if (begin < end)
      read(*layout.tensors[i], begin - layout.offsets[i], out.subspan(begin - offset, end - begin));
  }
  return out.size();
}

std::string ModelFile::part_sha256(Part part) const {
  const fs::path note =
      hashes_directory() / sha256_of(std::format("{}\n{}{}", kHashesVersion, identity(), part.name()));
  try {
    if (std::string known = read_text(note); is_hex(known, 64)) return known;
  } catch (const Error&) {
    log::debug("hashing the model's {}", part.name());
  }
  Digest digest;
  std::string chunk(kChunkBytes, '\0');
  for (std::uint64_t offset = 0; offset < part_bytes(part); offset += chunk.size()) {
    digest.update({chunk.data(), read_part(part, offset, chunk)});
  }
  std::string sha256 = digest.finish();
  try {
    write_file(note, sha256);
  } catch (const Error& error) {
    log::debug("the hash will be computed again next time: {}", error.what());
  }
  return sha256;
}

fs::path hashes_directory() { return cache_directory() / "hashes"; }
fs::path parts_directory() { return cache_directory() / "parts"; }

fs::path part_path(std::string_view sha256) {
  if (!is_hex(sha256, 64)) throw InputError("'{}' is not a SHA-256", printable(sha256.substr(0, 80)));
  return parts_directory() / std::format("{}.gguf", sha256);
}

}  // namespace millrace::model
