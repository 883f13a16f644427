#include "model/model_file.h"

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "model/digest.h"
#include "model/gguf.h"
#include "model/share.h"
#include "model/tokenizer_check.h"
#include "model/types.h"

namespace millrace::model {
namespace {

// Part of the key of remembered hashes: raise it when the bytes of any part change.
constexpr int kHashesVersion = 3;
constexpr int kPartVersion = 2;
constexpr std::int64_t kMaxVocabulary = 1 << 22;

fs::path note_for(const std::string& subject) {
  return hashes_directory() / sha256_of(std::format("{}\n{}", kHashesVersion, subject));
}

void write_note(const fs::path& note, const std::string& sha256) try {
  write_file(note, sha256);
} catch (const Error& error) {
  log::debug("the hash will be computed again next time: {}", error.what());
}

std::string noted(const fs::path& note, const std::string& what,
                  const std::function<std::string()>& compute) {
  std::error_code absent;
  if (std::string known = fs::exists(note, absent) ? read_text(note) : ""; is_hex(known, 64)) return known;
  log::debug("hashing {}", what);
  std::string sha256 = compute();
  write_note(note, sha256);
  return sha256;
}

// Where things are in the GGUF file that a part is sent as.
struct PartLayout {
  std::vector<const Tensor*> tensors;
  std::string header;
  std::vector<std::uint64_t> offsets;
  std::uint64_t bytes = 0;
};

// Numbers listed for each tensor: its type and its four dimensions.
constexpr std::size_t kTensorNumbers = 5;

// The content of the metadata part: the model's keys, and a list of all of its tensors.
Metadata metadata_part(const Shape& shape) {
  Metadata part = shape.keys;
  std::vector<std::string> names;
  std::vector<std::uint64_t> numbers;
  for (const Tensor& tensor : shape.tensors) {
    names.push_back(tensor.name);
    numbers.push_back(tensor.type);
    numbers.insert(numbers.end(), tensor.dims.begin(), tensor.dims.end());
  }
  part.set_integer("millrace.part.version", kPartVersion);
  part.set_integer("millrace.part.vocabulary", shape.vocabulary);
  part.set_texts("millrace.part.tensors", names);
  part.set_sizes("millrace.part.tensor_shapes", numbers);
  return part;
}

Shape read_metadata_part(const Metadata& part) {
  if (part.integer("millrace.part.version") != kPartVersion)
    part.refuse("millrace.part.version", "is unknown; run the same version of Millrace on every machine");
  const std::vector<std::string_view> names = part.texts("millrace.part.tensors");
  const std::vector<std::uint64_t> numbers = part.sizes("millrace.part.tensor_shapes");
  std::vector<Tensor> tensors;
  for (const std::string_view name : names) {
    const std::size_t at = tensors.size() * kTensorNumbers;
    if (numbers.size() != names.size() * kTensorNumbers || !weight_type_info(numbers[at]))
      part.refuse("millrace.part.tensor_shapes", "does not match the tensors");
    Dims dims;
    std::copy_n(&numbers[at + 1], dims.size(), dims.begin());
    tensors.push_back(make_tensor(std::string(name), static_cast<int>(numbers[at]), dims));
  }
  return examine_again(part, std::move(tensors), part.integer("millrace.part.vocabulary"));
}

// Refuses the other kinds of GGUF file that repositories hold beside a model's.
void require_whole_model(const Metadata& metadata) {
  const std::map<std::string, std::string_view> others = {
      {"adapter", "a LoRA adapter, which must first be merged into its model, as llama-export-lora does"},
      {"controlvector", "a control vector"},
      {"imatrix", "an importance matrix for quantizing a model"},
      {"clip", "the projector (mmproj) through which a model sees images or hears sound"},
      {"eagle3", "an EAGLE-3 head that drafts tokens for a model"},
      {"dflash", "a DFlash head that drafts tokens for a model"}};
  for (const char* key : {"general.type", "general.architecture"}) {
    if (const auto other = others.find(metadata.text(key, "")); other != others.end())
      throw InputError("{} is not a model: it is {}. Name the model's own file", metadata.file(),
                       other->second);
  }
}

}  // namespace

struct ModelFile::Contents {
  std::vector<fs::path> paths;
  std::vector<InputFile> files;
  Metadata metadata;
  Shape shape;
  std::vector<Tensor> tensors;  // In order of name, once indexed.
  std::map<Part, PartLayout> parts;
  // Set for a group member's share, which has no files of its own and reads from the whole model.
  std::shared_ptr<const Contents> whole;
  GroupShare share;

  [[nodiscard]] bool is_remote() const { return whole ? whole->is_remote() : files.front().is_remote(); }

  Metadata add_file(InputFile file) {
    GgufHeader header = read_gguf_header(files.emplace_back(std::move(file)));
    for (Tensor& tensor : header.tensors) {
      tensor.file = paths.size();
      tensors.push_back(std::move(tensor));
    }
    paths.push_back(files.back().path());
    return std::move(header.metadata);
  }

  void add_splits(const fs::path& gguf, const std::function<InputFile(const fs::path&)>& open) {
    const std::vector<std::string> names = split_names(gguf.string());
    for (const std::string& name : names) {
      Metadata own = add_file(open(name));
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

  void sort_tensors() {
    std::ranges::sort(tensors, {}, &Tensor::name);
    if (const auto twice = std::ranges::adjacent_find(tensors, {}, &Tensor::name); twice != tensors.end()) {
      throw InputError("{}: tensor {} is there twice", paths[twice->file].string(), printable(twice->name));
    }
  }

  [[nodiscard]] int vocabulary() const {
    const auto embedding = std::ranges::find(tensors, "token_embd.weight", &Tensor::name);
    if (embedding == tensors.end())
      throw InputError("{}: tensor token_embd.weight is missing", metadata.file());
    const std::string tokens = "tokenizer.ggml.tokens";
    const std::int64_t count = metadata.has(tokens)
                                   ? static_cast<std::int64_t>(metadata.values().at(tokens).count)
                                   : embedding->dims[1];
    if (count > kMaxVocabulary)
      throw InputError("{}: the vocabulary has {} tokens; the limit is {}", metadata.file(), count,
                       kMaxVocabulary);
    return static_cast<int>(count);
  }

  void lay_out_parts() {
    parts.try_emplace(Part{});
    for (const Tensor& tensor : tensors) {
      if (const std::optional<Part> part = shape.part_of(tensor.name))
        parts[*part].tensors.push_back(&tensor);
    }
    for (auto& [part, layout] : parts) {
      std::vector<Tensor> placed;
      placed.reserve(layout.tensors.size());
      for (const Tensor* tensor : layout.tensors) placed.push_back(*tensor);
      layout.header = encode_gguf_header(part == Part{} ? metadata_part(shape) : Metadata(), placed);
      layout.bytes =
          placed.empty() ? layout.header.size() : placed.back().offset + padded(placed.back().bytes);
      for (const Tensor& tensor : placed) layout.offsets.push_back(tensor.offset);
    }
  }

  [[nodiscard]] const PartLayout& layout(Part part) const {
    const auto found = parts.find(part);
    if (found == parts.end()) throw InputError("{} has no {}", metadata.file(), shape.name_of(part));
    return found->second;
  }
};

ModelFile::ModelFile(std::shared_ptr<const Contents> contents) : contents_(std::move(contents)) {}

ModelFile::ModelFile(const fs::path& gguf, const Shape* expected)
    : ModelFile(gguf, [](const fs::path& path) { return InputFile(path); }, expected) {}

ModelFile::ModelFile(const fs::path& gguf, const std::function<InputFile(const fs::path&)>& open,
                     const Shape* expected) {
  auto contents = std::make_shared<Contents>();
  contents->add_splits(gguf, open);
  contents->sort_tensors();
  const Metadata& metadata = contents->metadata;
  require_whole_model(metadata);
  const int vocabulary = contents->vocabulary();
  check_tokenizer(metadata, vocabulary);
  if (expected != nullptr &&
      outline_of(metadata, contents->tensors, vocabulary).header != expected->outline.header)
    throw InputError("{} is another model", metadata.file());
  contents->shape = expected != nullptr ? *expected : examine(metadata, contents->tensors, vocabulary);
  for (const Part& part : contents->shape.parts({0, contents->shape.layers}))
    contents->parts.try_emplace(part);
  contents->lay_out_parts();
  contents_ = std::move(contents);
}

ModelFile ModelFile::from_parts(const std::vector<fs::path>& parts) {
  auto contents = std::make_shared<Contents>();
  for (const fs::path& path : parts) {
    if (Metadata own = contents->add_file(InputFile(path)); !own.values().empty())
      contents->metadata = std::move(own);
  }
  if (contents->metadata.values().empty()) throw InputError("the model's metadata is not among its parts");
  contents->shape = read_metadata_part(contents->metadata);
  contents->sort_tensors();
  contents->lay_out_parts();
  return ModelFile(std::shared_ptr<const Contents>(std::move(contents)));
}

ModelFile ModelFile::divided(const GroupShare& share) const {
  if (share.is_whole()) return *this;
  if (!share.is_valid(shape().traits.tensor_split.most_members))
    throw InputError("{} cannot be divided among these {} workers", metadata().file(), share.members());
  auto contents = std::make_shared<Contents>(Contents{
      .paths = files(), .metadata = metadata(), .shape = shape(), .whole = contents_, .share = share});
  for (const Tensor& tensor : tensors()) {
    const auto weight = shape().traits.weights.find(tensor.name);
    if (weight != shape().traits.weights.end() && !weight->second.mtp_only)
      contents->tensors.push_back(SharedTensor(tensor, weight->second, share).tensor());
  }
  for (const auto& [part, layout] : contents_->parts) contents->parts.try_emplace(part);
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
  if (contents_->whole) {
    for (const int weight : contents_->share.weights) identity += std::format("{} ", weight);
    identity += std::format("member {}\n{}", contents_->share.member, ModelFile(contents_->whole).identity());
  }
  for (const InputFile& file : contents_->files) identity += file.identity() + '\n';
  return identity;
}

std::optional<fs::path> ModelFile::changed_file() const {
  for (const InputFile& file : contents_->files) {
    if (file.has_changed()) return file.path();
  }
  return std::nullopt;
}

fs::path ModelFile::vocabulary_file() const {
  if (!contents_->is_remote()) return files().front();
  Metadata keys;
  for (const auto& [key, value] : metadata().values()) {
    if (!key.starts_with("split.")) keys.set(key, value);
  }
  std::vector<Tensor> none;
  const std::string bytes = encode_gguf_header(keys, none);
  fs::path path = part_path(sha256_of(bytes));
  write_file(path, bytes);
  return path;
}

bool ModelFile::holds(LayerRange range) const {
  if (range.begin < 0 || range.end > shape().layers) return false;
  return std::ranges::all_of(shape().parts(range),
                             [&](Part part) { return contents_->parts.contains(part); });
}

const Tensor* ModelFile::find(std::string_view name) const {
  const auto found = std::ranges::lower_bound(
      tensors(), name, {}, [](const Tensor& tensor) -> std::string_view { return tensor.name; });
  return found != tensors().end() && found->name == name ? &*found : nullptr;
}

void ModelFile::read(const Tensor& tensor, std::uint64_t offset, std::span<char> out) const {
  MILLRACE_CHECK(offset <= tensor.bytes && out.size() <= tensor.bytes - offset);
  if (!contents_->whole) return contents_->files.at(tensor.file).read(tensor.offset + offset, out);
  const ModelFile model(contents_->whole);
  const Tensor& whole = *model.find(tensor.name);
  SharedTensor(whole, shape().traits.weights.at(tensor.name), contents_->share)
      .read(offset, out, [&](std::uint64_t from, std::span<char> bytes) { model.read(whole, from, bytes); });
}

std::size_t ModelFile::read_part(Part part, std::uint64_t offset, std::span<char> out) const {
  const PartLayout& layout = contents_->layout(part);
  if (offset >= layout.bytes) return 0;
  out = out.first(std::min<std::uint64_t>(out.size(), layout.bytes - offset));
  std::ranges::fill(out, 0);
  if (offset < layout.header.size()) layout.header.copy(out.data(), out.size(), offset);
  std::map<std::size_t, std::vector<InputFile::Piece>> pieces;  // By file.
  for (std::size_t i = 0; i < layout.tensors.size(); ++i) {
    const std::uint64_t begin = std::max(offset, layout.offsets[i]);
    const std::uint64_t end =
        std::min<std::uint64_t>(offset + out.size(), layout.offsets[i] + layout.tensors[i]->bytes);
    if (begin >= end) continue;
    const Tensor& tensor = *layout.tensors[i];
    const std::span<char> bytes = out.subspan(begin - offset, end - begin);
    if (contents_->whole) {
      read(tensor, begin - layout.offsets[i], bytes);
    } else {
      pieces[tensor.file].push_back({tensor.offset + begin - layout.offsets[i], bytes});
    }
  }
  for (auto& [file, of_file] : pieces) contents_->files.at(file).read_pieces(std::move(of_file));
  return out.size();
}

std::string ModelFile::part_sha256(Part part) const {
  const fs::path note = note_for(identity() + shape().name_of(part));
  if (contents_->is_remote()) return note.filename();
  return noted(note, "the model's " + shape().name_of(part), [&] {
    Digest digest;
    std::string chunk(kChunkBytes, '\0');
    for (std::uint64_t offset = 0; offset < part_bytes(part); offset += chunk.size())
      digest.update({chunk.data(), read_part(part, offset, chunk)});
    return digest.finish();
  });
}

std::string remembered_sha256(const fs::path& path) {
  return noted(note_for(InputFile(path).identity()), path.string(), [&] { return sha256_of_file(path); });
}

void remember_sha256(const fs::path& path, const std::string& sha256) {
  write_note(note_for(InputFile(path).identity()), sha256);
}

fs::path hashes_directory() { return cache_directory() / "hashes"; }
fs::path parts_directory() { return cache_directory() / "parts"; }

fs::path part_path(std::string_view sha256) {
  if (!is_hex(sha256, 64)) throw InputError("'{}' is not a SHA-256", printable(sha256.substr(0, 80)));
  return parts_directory() / std::format("{}.gguf", sha256);
}

}  // namespace millrace::model
