#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "base/files.h"

namespace millrace::import {

struct RemoteFile {
  std::string label;  // For messages.
  std::string url;
  std::optional<std::string> token;
  std::uint64_t bytes = 0;
  std::string hash;  // Its SHA-256, or Git's SHA-1 of it. With anything else, only the size is checked.
};

// Downloads to `path` + ".incomplete", going on from where an earlier try stopped, and renames that once the
// hash matches. The caller holds a lock. A broken connection keeps what has arrived; a full disk does not.
void download(const RemoteFile& remote, const fs::path& path);

// `count` bytes from `offset` on, or as many as there are.
std::string download_range(const RemoteFile& remote, std::uint64_t offset, std::uint64_t count);

}  // namespace millrace::import
