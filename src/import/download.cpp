#include "import/download.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/progress.h"
#include "base/system.h"
#include "base/units.h"
#include "import/disk.h"
#include "import/http.h"
#include "model/digest.h"

namespace millrace::import {
namespace {

// Storage refuses a request for much more, and a proxy may not pass one.
constexpr std::uint64_t kRangeBytes = std::uint64_t{1} << 30;

class PartialFile {
 public:
  explicit PartialFile(fs::path path)
      : path_(std::move(path)),
        descriptor_(open(path_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666)) {
    if (descriptor_ < 0) give_up();
    size_ = lseek(descriptor_, 0, SEEK_END);
  }
  PartialFile(const PartialFile&) = delete;
  PartialFile& operator=(const PartialFile&) = delete;
  ~PartialFile() { close(descriptor_); }

  [[nodiscard]] std::uint64_t size() const { return size_; }

  void clear() {
    if (ftruncate(descriptor_, 0) != 0) give_up();
    size_ = 0;
  }

  void append(std::string_view bytes) {
    for (const std::uint64_t end = size_ + bytes.size(); size_ < end;) {
      const ssize_t count = write(descriptor_, bytes.data() + bytes.size() - (end - size_), end - size_);
      if (count < 0 && errno != EINTR) give_up();
      size_ += std::max<ssize_t>(count, 0);
    }
  }

  void rename_to(const fs::path& path) {
    if (fsync(descriptor_) != 0 || rename(path_.c_str(), path.c_str()) != 0) give_up();
  }

 private:
  [[noreturn]] void give_up() const {
    const std::string cause = std::strerror(errno);
    unlink(path_.c_str());
    throw Error("cannot write {}: {}", path_.string(), cause);
  }

  fs::path path_;
  int descriptor_;
  std::uint64_t size_ = 0;
};

void fetch_rest(const RemoteFile& remote, PartialFile& file) {
  Progress progress("Downloading " + remote.label);
  const double start_s = monotonic_seconds();
  double received = 0;
  std::uint64_t furthest = file.size();
  for (Backoff patience; file.size() < remote.bytes;) {
    bool first_piece = true;
    const auto receive = [&](long status, std::string_view bytes) {
      if (std::exchange(first_piece, false) && status != 206) file.clear();  // The server ignored the range.
      file.append(bytes);
      received += static_cast<double>(bytes.size());
      const auto total = static_cast<double>(remote.bytes);
      progress.update(static_cast<double>(file.size()) / total,
                      std::format("of {}, {}/s", format_bytes(total),
                                  format_bytes(received / (monotonic_seconds() - start_s))));
      return file.size() <= remote.bytes;
    };
    const std::uint64_t end = std::min(remote.bytes, file.size() + kRangeBytes);
    const bool is_whole = file.size() == 0 && end == remote.bytes;
    const HttpResponse response = perform(
        {remote.url, remote.token, is_whole ? "" : std::format("{}-{}", file.size(), end - 1), receive});
    if (file.size() > furthest) patience = {};
    furthest = std::max(furthest, file.size());
    if (file.size() < end && !patience.waits_after(response, remote.label)) {
      throw Error("cannot download {}: {}; run again to go on from byte {}", remote.label, response.trouble(),
                  file.size());
    }
  }
}

bool intact(const RemoteFile& remote, const fs::path& path) {
  if (fs::file_size(path) != remote.bytes) return false;
  if (model::is_hex(remote.hash, 64)) return model::sha256_of_file(path) == remote.hash;
  if (!model::is_hex(remote.hash, 40)) return true;
  model::Digest digest(model::Digest::Kind::kSha1);
  digest.update(std::format("blob {}", remote.bytes) + '\0');
  digest.update_from_file(path);
  return digest.finish() == remote.hash;
}

}  // namespace

void download(const RemoteFile& remote, const fs::path& path) {
  const fs::path partial = path.string() + ".incomplete";
  const std::uint64_t present = fs::exists(partial) ? fs::file_size(partial) : 0;
  require_room(path, remote.bytes - std::min(present, remote.bytes));
  PartialFile file(partial);
  // A partial file from an earlier run may be what is damaged, so a resumed download gets a second try from
  // the start.
  for (int goes = present > 0 ? 2 : 1; goes > 0; --goes) {
    fetch_rest(remote, file);
    if (intact(remote, partial)) return file.rename_to(path);
    file.clear();
  }
  fs::remove(partial);
  throw Error("{} arrived corrupt: its checksum is not the hub's. Nothing was kept; run again", remote.label);
}

std::string RangeReader::read(std::uint64_t offset, std::uint64_t count) {
  count = std::min(count, remote_.bytes - std::min(offset, remote_.bytes));
  std::string bytes;
  if (count == 0) return bytes;
  const auto receive = [&](long status, std::string_view piece) {
    if (status != 206 && offset > 0)
      throw Error("cannot download part of {}: the server has no ranges", remote_.label);
    const std::size_t room = count - bytes.size();
    bytes += piece.substr(0, room);
    return piece.size() <= room;  // Stopping before the end of a reply closes its connection.
  };
  const std::string range = std::format("{}-{}", offset, offset + count - 1);
  std::unique_lock lock(mutex_);
  const std::string storage_url = storage_url_;
  lock.unlock();
  if (!storage_url.empty()) perform({storage_url, std::nullopt, range, receive});
  for (Backoff patience; bytes.size() < count;) {
    bytes.clear();
    const HttpResponse response = perform({remote_.url, remote_.token, range, receive});
    if (bytes.size() == count) {
      const std::string_view hub =
          std::string_view(remote_.url).substr(0, remote_.url.find('/', sizeof "https://") + 1);
      lock.lock();
      storage_url_ = response.url.starts_with(hub) ? "" : response.url;
    } else if (!patience.waits_after(response, remote_.label)) {
      throw Error("cannot download {}: {}", remote_.label, response.trouble());
    }
  }
  return bytes;
}

}  // namespace millrace::import
