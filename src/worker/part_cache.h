#pragma once

#include <atomic>

#include "base/error.h"
#include "base/files.h"
#include "wire/frame.h"

// The cache of parts that this machine has fetched. Most parts are named by the hash of their bytes. A part
// of a model on the hub is instead named by its place in the hub's files. Such a part is "sealed": the hash
// of the bytes that arrived is stored with it, so that later damage can be found.
namespace millrace::worker {

// Whether the part is there and unharmed; a damaged one is removed. Only a file that has been touched since
// it was last hashed is read.
bool is_cached(const std::string& name);

// Answers with a Chunk of the cached part, or with a Refused.
wire::Frame answer_from_cache(const wire::FetchT& fetch);

// A part that is being received. It holds a file lock, so workers that share a cache take turns. A write that
// fails throws DiskError, and removes the partial file.
class PartialPart {
 public:
  // Keeps what an earlier attempt left, as far as that can be trusted. Throws Error once `cancelled` is set.
  PartialPart(const std::string& name, bool is_sealed, const std::atomic<bool>& cancelled);
  PartialPart(const PartialPart&) = delete;
  PartialPart& operator=(const PartialPart&) = delete;
  ~PartialPart();

  // Returns how many bytes of the part an earlier attempt left, without checking them.
  static std::uint64_t size_of(const std::string& name);

  [[nodiscard]] std::uint64_t size() const;
  void append(std::string_view bytes);
  // Moves the part into the cache. If its hash is wrong, empties the file instead and returns false.
  bool finish();
  void discard() const;

 private:
  void keep_verified_blocks();
  void check(std::int64_t result) const;

  std::string name_;
  bool is_sealed_;
  fs::path path_;
  fs::path sums_;  // For a sealed part, a line with the size and hash of each block that was appended.
  int descriptor_ = -1;
};

class DiskError : public Error {
 public:
  using Error::Error;
};

}  // namespace millrace::worker
