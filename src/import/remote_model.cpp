#include "import/remote_model.h"

#include <fstream>
#include <mutex>

#include "base/error.h"
#include "base/log.h"
#include "model/digest.h"
#include "model/gguf.h"

namespace millrace::import {
namespace {

constexpr std::uint64_t kLeastHeaderBytes = 1 << 18;
// A run of small reads makes the reader fetch ahead. A group's share of a matrix is a piece of each row, and
// a request for each piece would take hours.
constexpr std::uint64_t kRowBytes = 1 << 16;
constexpr int kRowsBeforeReadingAhead = 16;
constexpr std::uint64_t kAheadBytes = 4 << 20;

class RemoteReader {
 public:
  explicit RemoteReader(RemoteFile remote) : ranges_(std::move(remote)) {}

  // The header's size is only known once it has been read.
  void load_header(const model::InputFile& file) {
    const fs::path kept = headers_directory() / model::sha256_of(file.identity());
    constexpr std::size_t kSealBytes = 64;
    std::ifstream stream(kept, std::ios::binary);
    header_.assign(std::istreambuf_iterator(stream), {});
    const std::string seal = header_.substr(0, kSealBytes);
    if (model::sha256_of(header_.erase(0, kSealBytes)) != seal) header_.clear();
    const std::size_t known = header_.size();
    model::read_gguf_header(file);
    has_header_ = true;
    try {
      if (header_.size() > known) write_file(kept, model::sha256_of(header_) + header_);
    } catch (const Error& error) {
      log::debug("the header will be downloaded again next time: {}", error.what());
    }
  }

  void read(std::uint64_t offset, std::span<char> out) {
    const std::uint64_t end = offset + out.size();
    if (!has_header_ && end > header_.size())
      header_ += ranges_.read(header_.size(), std::max(end + end / 2, kLeastHeaderBytes) - header_.size());
    if (end <= header_.size()) return static_cast<void>(header_.copy(out.data(), out.size(), offset));
    if (out.size() > kRowBytes) return copy(ranges_.read(offset, out.size()), 0, out);
    const std::lock_guard lock(mutex_);
    rows_ = offset >= last_end_ && offset - last_end_ < kRowBytes ? rows_ + 1 : 0;
    last_end_ = end;
    if (offset < ahead_from_ || end > ahead_from_ + ahead_.size()) {
      ahead_ = ranges_.read(offset, rows_ < kRowsBeforeReadingAhead ? out.size() : kAheadBytes);
      ahead_from_ = offset;
    }
    copy(ahead_, offset - ahead_from_, out);
  }

 private:
  void copy(const std::string& bytes, std::size_t from, std::span<char> out) const {
    if (bytes.copy(out.data(), out.size(), from) != out.size())
      throw Error("{} is too short", ranges_.remote().label);
  }

  RangeReader ranges_;
  std::string header_;  // The file's header, and perhaps some bytes after it.
  bool has_header_ = false;
  std::mutex mutex_;  // Guards the members below.
  std::string ahead_;
  std::uint64_t ahead_from_ = 0;
  std::uint64_t last_end_ = 0;
  int rows_ = 0;
};

HubName name_of(const HubModel& origin) {
  const std::optional<HubName> name = parse_hub_name(origin.repository + "@" + origin.commit);
  if (!name || origin.files.empty()) throw Error("the model's place on the hub makes no sense");
  return *name;
}

}  // namespace

model::InputFile open_remote_file(const HubRepository& repository, const std::string& gguf) {
  const RemoteFile remote = repository.locate(gguf);
  const auto reader = std::make_shared<RemoteReader>(remote);
  // The file's identity is its SHA-256. Where the hub gives none, as for a small file, the commit and name
  // serve.
  model::InputFile file(
      gguf, remote.bytes,
      model::is_hex(remote.hash, 64) ? remote.hash : repository.snapshot().filename().string() + gguf,
      std::bind_front(&RemoteReader::read, reader));
  reader->load_header(file);
  return file;
}

RemoteModel open_remote(const HubRepository& repository, const std::string& gguf,
                        const model::Shape* expected) {
  HubModel origin{repository.name().repository, repository.snapshot().filename()};
  const auto open = [&](const fs::path& name) {
    model::InputFile file = open_remote_file(repository, name);
    origin.files.push_back({name, file.identity()});
    return file;
  };
  model::ModelFile file(gguf, open, expected);
  return {std::move(origin), std::move(file)};
}

model::ModelFile open_remote(const HubModel& origin, const model::Shape& expected) {
  return open_remote(HubRepository(name_of(origin)), origin.files[0].name, &expected).file;
}

std::optional<fs::path> find_downloaded(const HubModel& origin) {
  const fs::path snapshot = repository_folder(name_of(origin)) / "snapshots" / origin.commit;
  const auto is_there = [&](const HubModel::File& file) {
    return link_if_cached(snapshot, file.name, file.sha256);
  };
  return std::ranges::all_of(origin.files, is_there) ? std::optional(snapshot / origin.files[0].name)
                                                     : std::nullopt;
}

bool has_published_hashes(const model::ModelFile& fetched, const HubModel& origin) {
  const HubRepository repository(name_of(origin));
  std::string chunk(model::kChunkBytes, '\0');
  return std::ranges::all_of(origin.files, [&](const HubModel::File& published) {
    if (!model::is_hex(published.sha256, 64)) return true;
    const model::InputFile file = open_remote_file(repository, published.name);
    model::Digest digest;
    std::uint64_t done = 0;
    const auto hash_until = [&](std::uint64_t end, const model::InputFile::Read& read) {
      while (done < end) {
        const std::size_t count = std::min<std::uint64_t>(chunk.size(), end - done);
        read(done, {chunk.data(), count});
        digest.update({chunk.data(), count});
        done += count;
      }
    };
    // The header, and whatever else is in no part, comes from the hub.
    const auto from_hub = std::bind_front(&model::InputFile::read, &file);
    std::vector<model::Tensor> tensors = model::read_gguf_header(file).tensors;
    std::ranges::sort(tensors, {}, &model::Tensor::offset);
    for (const model::Tensor& tensor : tensors) {
      const model::Tensor* own = fetched.find(tensor.name);
      if (own == nullptr || own->bytes != tensor.bytes) continue;
      hash_until(tensor.offset, from_hub);
      hash_until(tensor.offset + tensor.bytes,
                 [&](std::uint64_t at, std::span<char> out) { fetched.read(*own, at - tensor.offset, out); });
    }
    hash_until(file.size(), from_hub);
    return digest.finish() == published.sha256;
  });
}

fs::path headers_directory() { return cache_directory() / "headers"; }

}  // namespace millrace::import
