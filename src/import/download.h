#pragma once

#include <cstdint>
#include <mutex>
#include <optional>
#include <string>

#include "base/files.h"

namespace millrace::import {

struct RemoteFile {
  std::string label;  // For messages.
  std::string url;
  std::optional<std::string> token;
  std::uint64_t bytes = 0;
  // The file's SHA-256, or Git's SHA-1 of it. With any other value, only the size is checked.
  std::string hash;
};

// Downloads to `path` + ".incomplete", going on from where an earlier try stopped, and renames that once the
// hash matches. The caller holds a lock. A broken connection keeps what has arrived; a full disk does not.
void download(const RemoteFile& remote, const fs::path& path);

// Downloads ranges of one file. The hub limits how often it may be asked, so ranges are requested from the
// storage that the hub redirects to, for as long as that storage answers. Any thread may use a RangeReader.
class RangeReader {
 public:
  explicit RangeReader(RemoteFile remote) : remote_(std::move(remote)) {}

  [[nodiscard]] const RemoteFile& remote() const { return remote_; }
  // `count` bytes from `offset` on, or as many as there are.
  std::string read(std::uint64_t offset, std::uint64_t count);

 private:
  RemoteFile remote_;
  std::mutex mutex_;
  std::string storage_url_;
};

}  // namespace millrace::import
