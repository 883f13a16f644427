#pragma once

#include <atomic>

#include "base/error.h"
#include "base/files.h"
#include "wire/frame.h"

// The parts that this machine has fetched. Most are named by the hash of their bytes. One of a model that
// only the hub has whole is named by its place there, so the hash of what arrived is kept beside it, as its
// seal.
namespace millrace::worker {

// Whether the part is there and unharmed; a damaged one is removed. Only a file that has been touched since
// it was last hashed is read.
bool is_cached(const std::string& name);

// A Chunk of a cached part, or a Refused.
wire::Frame answer_from_cache(const wire::FetchT& fetch);

// A part being received. Workers that share a cache take turns by its lock. A write that fails throws
// DiskError, and leaves nothing behind.
class PartialPart {
 public:
  // Keeps what an earlier attempt left, as far as that can be trusted. Throws Error once `cancelled` is set.
  PartialPart(const std::string& name, bool is_sealed, const std::atomic<bool>& cancelled);
  PartialPart(const PartialPart&) = delete;
  PartialPart& operator=(const PartialPart&) = delete;
  ~PartialPart();

  // What an earlier attempt left of the part, unchecked.
  static std::uint64_t size_of(const std::string& name);

  [[nodiscard]] std::uint64_t size() const;
  void append(std::string_view bytes);
  // Puts it into the cache. False, and it is empty again, if its bytes do not have its name.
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
