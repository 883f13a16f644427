#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "base/files.h"

namespace millrace::model {

// How much of a large file is in memory at once.
inline constexpr std::uint64_t kChunkBytes = 1 << 20;

// An open regular file that any thread may read at any offset. Failures throw InputError naming it.
class InputFile {
 public:
  explicit InputFile(fs::path path);
  // A file that is not on this machine is read through such a function. Its identity is the same on every
  // machine.
  using Read = std::function<void(std::uint64_t offset, std::span<char> out)>;
  InputFile(fs::path name, std::uint64_t size, std::string identity, Read read);
  InputFile(InputFile&& other) noexcept;
  InputFile& operator=(InputFile&&) = delete;
  ~InputFile();

  [[nodiscard]] const fs::path& path() const { return path_; }
  [[nodiscard]] std::string name() const { return path_.string(); }
  [[nodiscard]] std::uint64_t size() const { return size_; }
  // Differs once the file has been replaced or written to.
  [[nodiscard]] const std::string& identity() const { return identity_; }

  // Whether its path now leads to a file of another identity. A file that is gone has not changed.
  [[nodiscard]] bool has_changed() const;

  [[nodiscard]] bool is_remote() const { return remote_ != nullptr; }

  // Throws if the file has been written to since it was opened, so no reader mixes two versions of it.
  void read(std::uint64_t offset, std::span<char> out) const;
  // A byte range for read_pieces(). In a remote file, pieces that lie close together are fetched as one.
  struct Piece {
    std::uint64_t offset;
    std::span<char> out;
  };
  void read_pieces(std::vector<Piece> pieces) const;

 private:
  fs::path path_;
  int descriptor_;
  std::uint64_t size_ = 0;
  std::int64_t written_ns_ = 0;
  std::string identity_;
  Read remote_;
};

}  // namespace millrace::model
