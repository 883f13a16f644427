#include "coordinator/library.h"

#include "base/error.h"
#include "base/progress.h"
#include "base/text.h"
#include "model/digest.h"

namespace millrace::coordinator {

Library::Library(model::ModelFile model) : model_(std::move(model)) {
  const std::vector<model::Part> all = shape().parts({0, shape().layers});
  Progress progress("Hashing the model");
  for (const model::Part& part : all) {
    hashes_[part] = model_.part_sha256(part);
    progress.update(static_cast<double>(hashes_.size()) / all.size());
  }
  hash_ = model::sha256_of(join(part_hashes(), ""));
  metadata_ = read({}, 0, model_.part_bytes({}));
}

std::vector<std::string> Library::part_hashes() const {
  std::vector<std::string> hashes;
  for (const model::Part& part : shape().parts({0, shape().layers})) hashes.push_back(hashes_.at(part));
  return hashes;
}

std::vector<std::unique_ptr<wire::PartT>> Library::parts(LayerRange layers) const {
  std::vector<std::unique_ptr<wire::PartT>> parts;
  for (const model::Part& part : shape().parts(layers)) {
    parts.push_back(std::make_unique<wire::PartT>(
        wire::PartT{.sha256 = hashes_.at(part), .bytes = model_.part_bytes(part)}));
  }
  return parts;
}

std::vector<std::uint8_t> Library::read(model::Part part, std::uint64_t offset, std::size_t bytes) const {
  std::vector<std::uint8_t> buffer(bytes);
  buffer.resize(model_.read_part(part, offset, {reinterpret_cast<char*>(buffer.data()), bytes}));
  return buffer;
}

wire::Frame Library::answer(const wire::FetchT& fetch) const {
  try {
    for (const auto& [part, hash] : hashes_) {
      if (hash != fetch.sha256 || fetch.offset >= model_.part_bytes(part)) continue;
      return wire::encode(wire::ChunkT{.bytes = read(part, fetch.offset, wire::kChunkBytes)});
    }
    throw Error("the coordinator's model has no such part");
  } catch (const Error& error) {
    return wire::encode(wire::RefusedT{.reason = error.what()});
  }
}

}  // namespace millrace::coordinator
