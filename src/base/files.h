#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace millrace {

namespace fs = std::filesystem;

// A text file as people save it: drops a BOM, converts UTF-16 to UTF-8 and CRLF or CR to LF.
// Throws InputError if it cannot be read or is larger than `max_bytes`.
std::string read_text(const fs::path& path, std::uint64_t max_bytes = 64'000'000);
// Converts bytes that were already read from `path`, as read_text() does.
std::string text_of(std::string bytes, const fs::path& path);

// A file that appears under its name only on commit(). If it is dropped before that, it leaves nothing
// behind. As with a shell's >, a link is followed, a private file stays private, and a pipe or a device is
// written to directly. Missing folders are created. Failures, a full disk among them, throw Error naming the
// file.
class AtomicFile {
 public:
  explicit AtomicFile(fs::path path, int mode = 0644);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(std::string_view bytes);
  void commit();

 private:
  fs::path path_;
  fs::path temporary_;
  int descriptor_ = -1;
};

// Throws if an AtomicFile of that name would. A pipe is not opened, since its reader would take the check for
// the end of the data.
void check_writable(const fs::path& path);
void write_file(const fs::path& path, std::string_view bytes, int mode = 0644);

// Millrace's folders, under $MILLRACE_HOME or else the XDG folders. No call creates anything.
fs::path cache_directory();
fs::path state_directory();
// It has a folder for each worker's store of conversations.
inline fs::path conversations_directory() { return cache_directory() / "conversations"; }

}  // namespace millrace
