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
// A group's share of a matrix is a piece of each row, and asking for each would take hours.
constexpr std::uint64_t kRowBytes = 1 << 16;
constexpr int kRowsBeforeReadingAhead = 16;
constexpr std::uint64_t kAheadBytes = 4 << 20;

class RemoteReader {
 public:
  explicit RemoteReader(RemoteFile remote) : remote_(std::move(remote)) {}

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
      header_ += download_range(remote_, header_.size(),
                                std::max(end + end / 2, kLeastHeaderBytes) - header_.size());
    if (end <= header_.size()) return static_cast<void>(header_.copy(out.data(), out.size(), offset));
    if (out.size() > kRowBytes) return copy(download_range(remote_, offset, out.size()), 0, out);
    const std::lock_guard lock(mutex_);
    rows_ = offset >= last_end_ && offset - last_end_ < kRowBytes ? rows_ + 1 : 0;
    last_end_ = end;
    if (offset < ahead_from_ || end > ahead_from_ + ahead_.size()) {
      ahead_ = download_range(remote_, offset, rows_ < kRowsBeforeReadingAhead ? out.size() : kAheadBytes);
      ahead_from_ = offset;
    }
    copy(ahead_, offset - ahead_from_, out);
  }

 private:
  void copy(const std::string& bytes, std::size_t from, std::span<char> out) const {
    if (bytes.copy(out.data(), out.size(), from) != out.size()) throw Error("{} is too short", remote_.label);
  }

  RemoteFile remote_;
  std::string header_;  // And a little more.
  bool has_header_ = false;
  std::mutex mutex_;  // Guards the rest.
  std::string ahead_;
  std::uint64_t ahead_from_ = 0;
  std::uint64_t last_end_ = 0;
  int rows_ = 0;
};

}  // namespace

model::InputFile open_remote_file(const HubRepository& repository, const std::string& gguf) {
  const RemoteFile remote = repository.locate(gguf);
  const auto reader = std::make_shared<RemoteReader>(remote);
  // Without a SHA-256, as for a small file, the commit says as much.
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
  const std::optional<HubName> name = parse_hub_name(origin.repository + "@" + origin.commit);
  if (!name || origin.files.empty()) throw Error("the model's place on the hub makes no sense");
  return open_remote(HubRepository(*name), origin.files[0].name, &expected).file;
}

std::optional<fs::path> find_downloaded(const HubModel& origin) {
  const std::optional<HubName> name = parse_hub_name(origin.repository + "@" + origin.commit);
  if (!name || origin.files.empty()) return std::nullopt;
  const fs::path snapshot = repository_folder(*name) / "snapshots" / origin.commit;
  std::error_code absent;
  const auto is_there = [&](const HubModel::File& file) { return fs::exists(snapshot / file.name, absent); };
  return std::ranges::all_of(origin.files, is_there) ? std::optional(snapshot / origin.files[0].name)
                                                     : std::nullopt;
}

fs::path headers_directory() { return cache_directory() / "headers"; }

}  // namespace millrace::import
