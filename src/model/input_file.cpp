#include "model/input_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/error.h"

namespace millrace::model {
namespace {

std::int64_t written_ns(const struct stat& status) {
#ifdef __APPLE__
  const timespec& time = status.st_mtimespec;
#else
  const timespec& time = status.st_mtim;
#endif
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

}  // namespace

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
  written_ns_ = written_ns(status);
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
      written_ns_(other.written_ns_),
      identity_(std::move(other.identity_)),
      remote_(std::move(other.remote_)) {}

InputFile::~InputFile() {
  if (descriptor_ >= 0) close(descriptor_);
}

bool InputFile::has_changed() const {
  std::error_code gone;
  return !is_remote() && fs::is_regular_file(path_, gone) && InputFile(path_).identity() != identity_;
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
  struct stat status{};
  if (fstat(descriptor_, &status) == 0 &&
      (std::cmp_not_equal(status.st_size, size_) || written_ns(status) != written_ns_))
    throw InputError("{} has changed since it was opened", name());
}

void InputFile::read_pieces(std::vector<Piece> pieces) const {
  constexpr std::uint64_t kJoinedGapBytes = 1 << 16;
  std::ranges::sort(pieces, {}, &Piece::offset);
  for (auto first = pieces.begin(); first != pieces.end();) {
    std::uint64_t end = first->offset + first->out.size();
    auto next = first + 1;
    for (; is_remote() && next != pieces.end() && next->offset <= end + kJoinedGapBytes; ++next)
      end = std::max(end, next->offset + next->out.size());
    if (next == first + 1) {
      read(first->offset, first->out);
    } else {
      std::string joined(end - first->offset, '\0');
      read(first->offset, joined);
      for (const Piece& piece : std::span(first, next))
        joined.copy(piece.out.data(), piece.out.size(), piece.offset - first->offset);
    }
    first = next;
  }
}

}  // namespace millrace::model
