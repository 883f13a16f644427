#include "store/folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "base/error.h"

namespace millrace::store {
namespace {

// The store leaves this share of its disk free, within these limits.
constexpr double kFreeShare = 0.05;
constexpr double kLeastFreeBytes = 1e9;
constexpr double kMostFreeBytes = 20e9;

using OpenFile = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

[[noreturn]] void fail(const char* verb, const fs::path& path) {
  throw Error("cannot {} {}: {}", verb, path.string(), std::strerror(errno));
}

OpenFile open_file(const fs::path& path, int flags, const char* mode) {
  OpenFile file(fdopen(open(path.c_str(), flags | O_CLOEXEC | O_NOFOLLOW, 0600), mode), std::fclose);
  if (!file) fail("open", path);
  return file;
}

// Returns a descriptor that holds the folder's lock, or -1 if another worker has it.
int try_lock(const fs::path& folder) {
  const int descriptor = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) fail("open", folder);
  if (flock(descriptor, LOCK_EX | LOCK_NB) == 0) return descriptor;
  const int cause = errno;
  close(descriptor);
  errno = cause;
  if (cause != EWOULDBLOCK) fail("lock", folder);
  return -1;
}

// Another process may be removing files meanwhile, so one that cannot be looked at is left out.
std::vector<Disk::File> files_in(const fs::path& folder) {
  std::vector<Disk::File> files;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    struct stat status{};
    if (lstat(entry.path().c_str(), &status) != 0 || !S_ISREG(status.st_mode)) continue;
    const std::chrono::duration<double> idle =
        fs::file_time_type::clock::now() - entry.last_write_time(ignored);
    files.push_back(
        {entry.path().filename(), static_cast<std::uint64_t>(status.st_size), std::max(0.0, idle.count())});
  }
  return files;
}

std::vector<fs::path> worker_folders() {
  std::vector<fs::path> folders;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(conversations_directory(), ignored)) {
    if (access((entry.path() / ".").c_str(), R_OK | W_OK) == 0) folders.push_back(entry.path());
  }
  return folders;
}

}  // namespace

void Folder::sweep(double idle_s) {
  for (const fs::path& folder : worker_folders()) {
    const int lock = try_lock(folder);
    if (lock < 0) continue;
    for (const File& file : files_in(folder)) {
      if (file.idle_s >= idle_s) unlink((folder / file.name).c_str());
    }
    close(lock);
  }
}

Folder::Folder() {
  std::error_code ignored;
  fs::create_directories(cache_directory(), ignored);
  for (int number = 0; lock_ < 0; ++number) {
    path_ = conversations_directory() / std::to_string(number);
    for (const fs::path& folder : {conversations_directory(), path_}) {
      if (mkdir(folder.c_str(), 0700) != 0 && errno != EEXIST) fail("make", folder);
    }
    lock_ = try_lock(path_);
  }
}

Folder::~Folder() { close(lock_); }

std::vector<Disk::File> Folder::list() const { return files_in(path_); }

std::string Folder::read(const std::string& name, std::uint64_t offset, std::size_t bytes) const {
  const OpenFile file = open_file(path_ / name, O_RDONLY, "r");
  std::string content(bytes, 0);
  if (pread(fileno(file.get()), content.data(), bytes, static_cast<off_t>(offset)) != std::ssize(content))
    throw Error("{} is cut short, or cannot be read", (path_ / name).string());
  return content;
}

// The file is not synced. If the power fails, what is missing of it is noticed when it is read.
void Folder::write(const std::string& name, std::span<const std::string> parts) {
  mkdir(conversations_directory().c_str(), 0700);  // A user may have emptied the cache directory.
  mkdir(path_.c_str(), 0700);
  const OpenFile file = open_file(path_ / name, O_WRONLY | O_CREAT | O_TRUNC, "w");
  for (const std::string& part : parts) {
    if (std::fwrite(part.data(), 1, part.size(), file.get()) != part.size()) fail("write", path_ / name);
  }
  if (std::fflush(file.get()) != 0) fail("write", path_ / name);
}

void Folder::touch(const std::string& name) { utimensat(AT_FDCWD, (path_ / name).c_str(), nullptr, 0); }

void Folder::remove(const std::string& name) { unlink((path_ / name).c_str()); }

std::int64_t Folder::spare_bytes() const {
  std::error_code failure;
  const fs::space_info space = fs::space(cache_directory(), failure);
  if (failure) return 0;
  const double kept_free =
      std::clamp(kFreeShare * static_cast<double>(space.capacity), kLeastFreeBytes, kMostFreeBytes);
  return static_cast<std::int64_t>(static_cast<double>(space.available) - kept_free);
}

}  // namespace millrace::store
