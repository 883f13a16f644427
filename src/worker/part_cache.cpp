#include "worker/part_cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cstring>
#include <fstream>
#include <thread>

#include "base/log.h"
#include "model/digest.h"
#include "model/model_file.h"

namespace millrace::worker {
namespace {

constexpr std::uint64_t kLargestBlock = 1 << 28;

fs::path seal_of(const std::string& name) { return model::hashes_directory() / (name + ".seal"); }
fs::path partial_path(const std::string& name) { return model::part_path(name).string() + ".partial"; }

}  // namespace

bool is_cached(const std::string& name) {
  const fs::path path = model::part_path(name);
  if (!fs::exists(path)) return false;
  if (model::remembered_sha256(path) == (fs::exists(seal_of(name)) ? read_text(seal_of(name)) : name))
    return true;
  log::warning("{} was damaged, and has been removed", path.string());
  fs::remove(path);
  return false;
}

wire::Frame answer_from_cache(const wire::FetchT& fetch) try {
  if (!is_cached(fetch.sha256)) throw Error("that worker has no such part in its cache");
  const model::InputFile file(model::part_path(fetch.sha256));
  wire::ChunkT chunk;
  chunk.bytes.resize(
      std::min<std::uint64_t>(wire::kChunkBytes, file.size() - std::min(fetch.offset, file.size())));
  file.read(fetch.offset, {reinterpret_cast<char*>(chunk.bytes.data()), chunk.bytes.size()});
  return wire::encode(std::move(chunk));
} catch (const std::exception& error) {
  return wire::encode(wire::RefusedT{.reason = error.what()});
}

PartialPart::PartialPart(const std::string& name, bool is_sealed, const std::atomic<bool>& cancelled)
    : name_(name), is_sealed_(is_sealed), path_(partial_path(name)), sums_(path_.string() + ".sums") {
  descriptor_ = open(path_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0644);
  check(descriptor_);
  while (flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    if (cancelled) {
      close(descriptor_);
      throw Error("cancelled");
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  // If the worker that had the lock finished the part, this is now that file.
  if (is_sealed && !fs::exists(model::part_path(name))) keep_verified_blocks();
}

PartialPart::~PartialPart() { close(descriptor_); }

std::uint64_t PartialPart::size_of(const std::string& name) {
  std::error_code absent;
  const std::uint64_t bytes = fs::file_size(partial_path(name), absent);
  return absent ? 0 : bytes;
}

void PartialPart::keep_verified_blocks() {
  std::ifstream file(path_, std::ios::binary);
  std::ifstream sums(sums_);
  std::string kept;
  std::int64_t end = 0;
  std::string block;
  std::string sha256;
  for (std::uint64_t bytes = 0; sums >> bytes >> sha256 && bytes <= kLargestBlock; end += std::ssize(block)) {
    block.resize(bytes);
    if (!file.read(block.data(), std::ssize(block)) || model::sha256_of(block) != sha256) break;
    kept += std::format("{} {}\n", bytes, sha256);
  }
  check(ftruncate(descriptor_, end));
  std::ofstream(sums_) << kept;
}

std::uint64_t PartialPart::size() const { return lseek(descriptor_, 0, SEEK_END); }

void PartialPart::append(std::string_view bytes) {
  for (std::string_view rest = bytes; !rest.empty();) {
    const ssize_t written = write(descriptor_, rest.data(), rest.size());
    check(written);
    rest.remove_prefix(written);
  }
  if (!is_sealed_) return;
  std::ofstream sums(sums_, std::ios::app);
  check(sums << bytes.size() << ' ' << model::sha256_of(bytes) << '\n' << std::flush ? 0 : -1);
}

bool PartialPart::finish() {
  const std::string sha256 = model::sha256_of_file(path_);
  if (!is_sealed_ && sha256 != name_) {
    check(ftruncate(descriptor_, 0));
    return false;
  }
  check(fsync(descriptor_));
  if (is_sealed_) write_file(seal_of(name_), sha256);
  fs::rename(path_, model::part_path(name_));
  fs::remove(sums_);
  model::remember_sha256(model::part_path(name_), sha256);
  return true;
}

void PartialPart::discard() const {
  unlink(path_.c_str());
  unlink(sums_.c_str());
}

void PartialPart::check(std::int64_t result) const {
  if (result >= 0) return;
  const int cause = errno;
  discard();
  throw DiskError("cannot write {}: {}", path_.string(), std::strerror(cause));
}

}  // namespace millrace::worker
