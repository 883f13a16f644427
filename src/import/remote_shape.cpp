#include "import/remote_shape.h"

#include <unistd.h>

#include <cstring>
#include <fstream>

#include "base/error.h"
#include "model/gguf.h"
#include "model/model_file.h"

namespace millrace::import {
namespace {

class ScratchFolder {
 public:
  ScratchFolder() : path_(fs::temp_directory_path() / "millrace-XXXXXX") {
    if (mkdtemp(path_.data()) == nullptr) throw Error("cannot create {}: {}", path_, std::strerror(errno));
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  [[nodiscard]] fs::path file_like(const fs::path& other) const { return fs::path(path_) / other.filename(); }

 private:
  std::string path_;
};

// A sparse file of the right size, with only the header filled in.
void copy_outline(const RemoteFile& remote, const fs::path& path) {
  write_file(path, "");
  fs::resize_file(path, remote.bytes);
  const auto copy = [&](std::uint64_t offset, std::uint64_t count) {
    std::ofstream file(path, std::ios::binary | std::ios::in);
    file.seekp(static_cast<std::streamoff>(offset)) << download_range(remote, offset, count) << std::flush;
    if (!file) throw Error("cannot write {}: {}", path.string(), std::strerror(errno));
  };
  // The header's size is only known once it reads.
  for (std::uint64_t have = 0, want = 1 << 20;; have = want, want *= 4) {
    copy(have, want - have);
    try {
      model::read_gguf_header(model::InputFile(path));
      return;
    } catch (const InputError&) {
      if (want >= std::min<std::uint64_t>(remote.bytes, 64 << 20)) throw;
    }
  }
}

}  // namespace

model::Shape remote_gguf_shape(const HubRepository& repository, const std::string& gguf) {
  const ScratchFolder scratch;
  for (const std::string& file : model::split_names(gguf)) {
    if (const fs::path cached = repository.snapshot() / file; fs::exists(cached)) {
      fs::create_symlink(cached, scratch.file_like(file));
    } else {
      copy_outline(repository.locate(file), scratch.file_like(file));
    }
  }
  return model::ModelFile(scratch.file_like(gguf)).shape();
}

}  // namespace millrace::import
