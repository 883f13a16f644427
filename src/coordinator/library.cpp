#include "coordinator/library.h"

#include "base/error.h"
#include "base/progress.h"
#include "base/text.h"
#include "model/digest.h"

namespace millrace::coordinator {
namespace {

std::vector<std::uint8_t> read_bytes(const model::ModelFile& model, model::Part part, std::uint64_t offset,
                                     std::size_t bytes) {
  std::vector<std::uint8_t> buffer(bytes);
  buffer.resize(model.read_part(part, offset, {reinterpret_cast<char*>(buffer.data()), bytes}));
  return buffer;
}

}  // namespace

Library::Library(model::ModelFile model) : model_(std::move(model)) {
  const std::vector<model::Part> all = shape().parts({0, shape().layers});
  Progress progress("Hashing the model");
  for (const model::Part& part : all) {
    hashes_[part] = model_.part_sha256(part);
    sources_.try_emplace(hashes_[part], model_, part);
    progress.update(static_cast<double>(hashes_.size()) / all.size());
  }
  hash_ = model::sha256_of(join(part_hashes(), ""));
  metadata_ = read_bytes(model_, {}, 0, model_.part_bytes({}));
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

Library::Source Library::source_of(const std::string& sha256) const {
  const std::lock_guard lock(mutex_);
  const auto found = sources_.find(sha256);
  if (found == sources_.end()) throw Error("the coordinator's model has no such part");
  return found->second;
}

wire::Frame Library::answer(const wire::FetchT& fetch) const {
  try {
    const auto [model, part] = source_of(fetch.sha256);
    if (fetch.offset >= model.part_bytes(part)) throw Error("the coordinator's part is shorter than that");
    return wire::encode(wire::ChunkT{.bytes = read_bytes(model, part, fetch.offset, wire::kChunkBytes)});
  } catch (const Error& error) {
    return wire::encode(wire::RefusedT{.reason = error.what()});
  }
}

wire::Frame Library::answer(const wire::DivideT& divide) const {
  try {
    const model::Part part = source_of(divide.sha256).second;
    const GroupShare share = wire::share_in(divide.share);
    std::unique_lock lock(mutex_);
    auto known = std::ranges::find(shares_, share, [](const auto& entry) { return entry.first; });
    if (known == shares_.end()) known = shares_.emplace(known, share, model_.divided(share));
    const model::ModelFile model = known->second;
    lock.unlock();
    const wire::PartT own{.sha256 = model.part_sha256(part), .bytes = model.part_bytes(part)};
    lock.lock();
    sources_.try_emplace(own.sha256, model, part);
    return wire::encode(own);
  } catch (const Error& error) {
    return wire::encode(wire::RefusedT{.reason = error.what()});
  }
}

}  // namespace millrace::coordinator
