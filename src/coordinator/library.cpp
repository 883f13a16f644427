#include "coordinator/library.h"

#include "base/error.h"
#include "base/progress.h"
#include "base/text.h"
#include "model/digest.h"

namespace millrace::coordinator {
namespace {

constexpr std::size_t kRelayedChunks = 8;

std::vector<std::uint8_t> read_bytes(const model::ModelFile& model, model::Part part, std::uint64_t offset,
                                     std::size_t bytes) {
  std::vector<std::uint8_t> buffer(bytes);
  buffer.resize(model.read_part(part, offset, {reinterpret_cast<char*>(buffer.data()), bytes}));
  return buffer;
}

}  // namespace

Library::Library(model::ModelFile model, std::optional<wire::HubT> hub) : model_(std::move(model)) {
  Listing listing{.hub = std::move(hub), .shape = model_->shape()};
  if (!listing.hub) listing.path = fs::absolute(model_->files().front());
  const std::vector<model::Part> all = listing.shape.parts({0, listing.shape.layers});
  Progress progress("Hashing the model");
  std::string hashes;
  for (const model::Part& part : all) {
    const std::string sha256 = model_->part_sha256(part);
    listing.parts[part] = {.sha256 = sha256, .bytes = model_->part_bytes(part)};
    sources_.try_emplace(sha256, *model_, part);
    hashes += sha256;
    progress.update(static_cast<double>(listing.parts.size()) / all.size());
  }
  listing.hash = model::sha256_of(hashes);
  listing.metadata = read_bytes(*model_, {}, 0, model_->part_bytes({}));
  listing_ = std::make_shared<const Listing>(std::move(listing));
}

Library::Library(std::shared_ptr<const model::EmbeddingModel> model) : whole_(std::move(model)) {
  Listing listing;
  listing.hash = model::remembered_sha256(whole_->file.path());
  listing.path = fs::absolute(whole_->file.path());
  listing.parts[{}] = {.sha256 = listing.hash, .bytes = whole_->file.size()};
  const std::string architecture = whole_->metadata.text("general.architecture");
  listing.embedder = {whole_->metadata.integer(architecture + ".block_count"), whole_->width,
                      whole_->memory_bytes};
  listing_ = std::make_shared<const Listing>(std::move(listing));
}

bool Library::has(const std::string& sha256) const {
  const std::lock_guard lock(mutex_);
  return whole_ ? sha256 == listing_->hash : sources_.contains(sha256);
}

std::optional<fs::path> Library::changed_file() const {
  if (model_) return model_->changed_file();
  return whole_->file.has_changed() ? std::optional(whole_->file.path()) : std::nullopt;
}

Library::Source Library::source_of(const std::string& sha256) const {
  const std::lock_guard lock(mutex_);
  const auto found = sources_.find(sha256);
  if (found == sources_.end()) throw Error("the coordinator's model has no such part");
  return found->second;
}

std::vector<std::uint8_t> Library::chunk_at(const wire::FetchT& fetch) const {
  if (whole_) {
    std::vector<std::uint8_t> bytes(std::min<std::uint64_t>(
        wire::kChunkBytes, whole_->file.size() - std::min(fetch.offset, whole_->file.size())));
    whole_->file.read(fetch.offset, {reinterpret_cast<char*>(bytes.data()), bytes.size()});
    return bytes;
  }
  const auto [model, part] = source_of(fetch.sha256);
  if (fetch.offset >= model.part_bytes(part)) throw Error("the coordinator's part is shorter than that");
  if (!listing_->hub) return read_bytes(model, part, fetch.offset, wire::kChunkBytes);

  // Each question to the hub costs a round trip or three, so a relay asks for many chunks at once.
  thread_local struct {
    std::string sha256;
    std::uint64_t offset = 0;
    std::vector<std::uint8_t> bytes;
  } block;
  const std::uint64_t end = std::min<std::uint64_t>(fetch.offset + wire::kChunkBytes, model.part_bytes(part));
  if (block.sha256 != fetch.sha256 || fetch.offset < block.offset || end > block.offset + block.bytes.size())
    block = {fetch.sha256, fetch.offset,
             read_bytes(model, part, fetch.offset, kRelayedChunks * wire::kChunkBytes)};
  return {&block.bytes[fetch.offset - block.offset], block.bytes.data() + (end - block.offset)};
}

wire::Frame Library::answer(const wire::FetchT& fetch) const {
  try {
    return wire::encode(wire::ChunkT{.bytes = chunk_at(fetch)});
  } catch (const Error& error) {
    return wire::encode(wire::RefusedT{.reason = error.what()});
  }
}

wire::Frame Library::answer(const wire::ShardT& shard) const {
  try {
    const model::Part part = source_of(shard.sha256).second;
    const GroupShare share = wire::share_in(shard.share);
    std::unique_lock lock(mutex_);
    auto known = std::ranges::find(shares_, share, [](const auto& entry) { return entry.first; });
    if (known == shares_.end()) known = shares_.emplace(known, share, model_->divided(share));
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
