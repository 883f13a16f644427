#include "model/input_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <utility>

#include "base/error.h"

namespace millrace::model {

// O_NONBLOCK keeps a named pipe from holding up the check that refuses it.
InputFile::InputFile(fs::path path)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor_ < 0) throw InputError("cannot read {}: {}", name(), std::strerror(errno));
  struct stat status{};
  if (fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
    close(descriptor_);
    throw InputError("{} is not a regular file", name());
  }
  size_ = status.st_size;
  std::error_code ignored;
  const auto written =
      static_cast<std::int64_t>(fs::last_write_time(path_, ignored).time_since_epoch().count());
  identity_ = std::format("{}:{}:{}:{}", status.st_ino, size_, written, status.st_ctime);
}

InputFile::InputFile(fs::path name, std::uint64_t size, std::string identity, Read read)
    : path_(std::move(name)),
      descriptor_(-1),
      size_(size),
      identity_(std::move(identity)),
      remote_(std::move(read)) {}

InputFile::InputFile(InputFile&& other) noexcept
    : path_(std::move(other.path_)),
      descriptor_(std::exchange(other.descriptor_, -1)),
      size_(other.size_),
      identity_(std::move(other.identity_)),
      remote_(std::move(other.remote_)) {}

InputFile::~InputFile() {
  if (descriptor_ >= 0) close(descriptor_);
}

void InputFile::read(std::uint64_t offset, std::span<char> out) const {
  if (remote_) return remote_(offset, out);
  while (!out.empty()) {
    const ssize_t count = pread(descriptor_, out.data(), out.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw InputError("cannot read {}: {}", name(), std::strerror(errno));
    if (count == 0) throw InputError("{} is truncated: it ends before byte {}", name(), offset + out.size());
    offset += count;
    out = out.subspan(count);
  }
}

}  // namespace millrace::model
