#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/files.h"

namespace millrace::import {

// Creates the folder of `file`. Throws Error, with both sizes, unless its disk has `bytes` free.
void require_room(const fs::path& file, std::uint64_t bytes);

// The files in `folder` and up to two folders below it, as sorted relative paths.
std::vector<std::string> files_under(const fs::path& folder);

// Held by one process at a time, and released when that process ends in any way. Leaves no file behind.
class FileLock {
 public:
  explicit FileLock(fs::path path);  // Waits for the lock, and tells the user that it is waiting.
  FileLock(const FileLock&) = delete;
  FileLock& operator=(const FileLock&) = delete;
  ~FileLock();

 private:
  fs::path path_;
  int descriptor_ = -1;
};

}  // namespace millrace::import
