#include "base/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <boost/locale/encoding_utf.hpp>

#include <cerrno>
#include <codecvt>
#include <cstring>
#include <fstream>
#include <locale>

#include "base/error.h"
#include "base/system.h"

namespace millrace {
namespace {

// The standard library's converter is deprecated, but has no successor and needs no shared library.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
std::string from_utf16(const std::string& bytes, const fs::path& path) try {
  std::wstring_convert<std::codecvt_utf16<char32_t, 0x10ffff, std::consume_header>, char32_t> utf16;
  return boost::locale::conv::utf_to_utf<char>(utf16.from_bytes(bytes));
} catch (const std::range_error&) {
  throw InputError("{}: the file is not valid UTF-16", path.string());
}
#pragma GCC diagnostic pop

[[noreturn]] void cannot_write(const fs::path& path) {
  throw Error("cannot write {}: {}", path.string(), std::strerror(errno));
}

// Whether `path` is a pipe, a device, or a name for one of this process's descriptors, such as /dev/stdout.
bool is_stream(const fs::path& path) {
  std::error_code absent;
  return fs::is_other(path, absent) || path.string().starts_with("/dev/std") ||
         path.string().starts_with("/dev/fd/") || path.string().starts_with("/proc/");
}

// The file that a link leads to need not exist yet.
fs::path without_links(fs::path path) {
  constexpr int kMostLinks = 40;
  std::error_code absent;
  for (int links = 0; fs::is_symlink(path, absent); ++links) {
    errno = ELOOP;
    if (links == kMostLinks) cannot_write(path);
    path = path.parent_path() / fs::read_symlink(path);
  }
  return path;
}

fs::path directory(const char* leaf, const char* xdg_variable, const char* under_home) {
  if (const auto home = environment("MILLRACE_HOME")) return fs::absolute(*home) / leaf;
  if (const auto xdg = environment(xdg_variable)) return fs::path(*xdg) / "millrace";
  return home_directory() / under_home / "millrace";
}

}  // namespace

std::string read_text(const fs::path& path, std::uint64_t max_bytes) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw InputError("cannot read {}: {}", path.string(), std::strerror(errno));
  if (fs::is_directory(path)) throw InputError("cannot read {}: it is a folder", path.string());
  std::string bytes;
  for (char chunk[1 << 16]; file.read(chunk, sizeof chunk) || file.gcount() > 0;) {
    bytes.append(chunk, file.gcount());
    if (bytes.size() > max_bytes) {
      throw InputError("{}: the file is larger than the limit of {} bytes", path.string(), max_bytes);
    }
  }
  return text_of(std::move(bytes), path);
}

std::string text_of(std::string bytes, const fs::path& path) {
  if (bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff")) bytes = from_utf16(bytes, path);
  std::string text;
  text.reserve(bytes.size());
  for (std::size_t at = bytes.starts_with("\xef\xbb\xbf") ? 3 : 0; at < bytes.size(); ++at) {
    if (bytes[at] == '\r' && bytes[at + 1] == '\n') continue;
    text += bytes[at] == '\r' ? '\n' : bytes[at];
  }
  return text;
}

AtomicFile::AtomicFile(fs::path path, int mode) : path_(std::move(path)) {
  if (is_stream(path_)) {
    descriptor_ = open(path_.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC);
    if (descriptor_ < 0) cannot_write(path_);
    return;
  }
  path_ = without_links(path_);
  if (struct stat old{}; stat(path_.c_str(), &old) == 0) {
    errno = EISDIR;
    if (S_ISDIR(old.st_mode)) cannot_write(path_);
    mode &= static_cast<int>(old.st_mode) | S_IRUSR | S_IWUSR;
  }
  std::error_code reported_by_mkostemp;
  fs::create_directories(path_.parent_path(), reported_by_mkostemp);
  std::string name = path_.string() + ".tmp-XXXXXX";
  descriptor_ = mkostemp(name.data(), O_CLOEXEC);
  if (descriptor_ < 0) cannot_write(path_);
  temporary_ = name;
  fchmod(descriptor_, mode);
}

AtomicFile::~AtomicFile() {
  close(descriptor_);
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

void AtomicFile::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) cannot_write(path_);
    if (written > 0) bytes.remove_prefix(written);
  }
}

void AtomicFile::commit() {
  if (temporary_.empty()) return;
  if (fsync(descriptor_) != 0 || rename(temporary_.c_str(), path_.c_str()) != 0) cannot_write(path_);
  temporary_.clear();
}

void check_writable(const fs::path& path) {
  if (!is_stream(path)) std::ignore = AtomicFile(path);
}

void write_file(const fs::path& path, std::string_view bytes, int mode) {
  AtomicFile file(path, mode);
  file.write(bytes);
  file.commit();
}

fs::path cache_directory() { return directory("cache", "XDG_CACHE_HOME", ".cache"); }
fs::path state_directory() { return directory("state", "XDG_STATE_HOME", ".local/state"); }

}  // namespace millrace
