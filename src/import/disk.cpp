#include "import/disk.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "base/log.h"
#include "base/units.h"

namespace millrace::import {
namespace {

void create_folder_of(const fs::path& file) {
  std::error_code error;
  fs::create_directories(file.parent_path(), error);
  if (error) throw Error("cannot create {}: {}", file.parent_path().string(), error.message());
}

bool still_at(const fs::path& path, int descriptor) {
  struct stat opened{};
  struct stat named{};
  return fstat(descriptor, &opened) == 0 && stat(path.c_str(), &named) == 0 && opened.st_ino == named.st_ino;
}

}  // namespace

void require_room(const fs::path& file, std::uint64_t bytes) {
  create_folder_of(file);
  std::error_code unknown;
  const fs::space_info space = fs::space(file.parent_path(), unknown);
  if (unknown || space.capacity == 0 || space.available >= bytes) return;
  throw Error("not enough disk space for {}: it needs {} and {} is free; see `millrace cache`", file.string(),
              format_bytes(static_cast<double>(bytes)), format_bytes(static_cast<double>(space.available)));
}

std::vector<std::string> files_under(const fs::path& folder) {
  std::vector<std::string> files;
  fs::recursive_directory_iterator entry(folder, fs::directory_options::skip_permission_denied);
  for (; entry != end(entry); ++entry) {
    if (entry.depth() == 2) entry.disable_recursion_pending();
    std::error_code unreadable;
    if (entry->is_regular_file(unreadable)) files.push_back(entry->path().lexically_relative(folder));
  }
  std::ranges::sort(files);
  return files;
}

FileLock::FileLock(fs::path path) : path_(std::move(path)) {
  create_folder_of(path_);
  // The last holder removes the file, so a lock counts only if its file is still the one of that name.
  while (true) {
    descriptor_ = open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (descriptor_ < 0) throw Error("cannot write {}: {}", path_.string(), std::strerror(errno));
    // Where the file system has no locks, go on without: files still appear whole or not at all.
    if (flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
      log::info("waiting for another process that holds {}", path_.string());
      while (flock(descriptor_, LOCK_EX) != 0 && errno == EINTR) continue;
    }
    if (still_at(path_, descriptor_)) return;
    close(descriptor_);
  }
}

FileLock::~FileLock() {
  unlink(path_.c_str());
  close(descriptor_);
}

}  // namespace millrace::import
