#include "api/batches/store_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstring>

#include "base/error.h"
#include "base/log.h"

namespace millrace::api {
namespace {

// An object is a file or a batch. A file is its pieces in order, and a batch has lines until they are
// answered.
constexpr const char* kBatchesVersion1 = R"(
  CREATE TABLE objects(number INTEGER PRIMARY KEY AUTOINCREMENT, id BLOB UNIQUE, kind INTEGER, user BLOB, record BLOB,
                       purpose BLOB, open INTEGER);
  CREATE INDEX by_user ON objects(kind, user, number);
  CREATE INDEX open_ones ON objects(open);
  CREATE TABLE pieces(file BLOB, number INTEGER, bytes BLOB, PRIMARY KEY(file, number));
  CREATE TABLE lines(batch BLOB, number INTEGER, custom_id BLOB, body BLOB, result BLOB, failed INTEGER,
                     PRIMARY KEY(batch, number));
)";
// In version 2, an object's user is one of the owners, files can expire, and an answer becomes a piece at
// once.
constexpr const char* kBatchesVersion2 = R"(
  CREATE TABLE owners(id BLOB PRIMARY KEY, name BLOB, credential BLOB, server BLOB);
  CREATE INDEX by_name ON owners(name);
  INSERT INTO owners(id, name) SELECT DISTINCT user, user FROM objects;
  ALTER TABLE objects RENAME COLUMN open TO state;
  ALTER TABLE objects ADD COLUMN expires INTEGER;
  CREATE INDEX expiring ON objects(expires);
  INSERT INTO pieces
    SELECT CAST('file-' || substr(CAST(batch AS TEXT), 7) || iif(failed, 'e', 'o') AS BLOB), number, result
    FROM lines WHERE result IS NOT NULL;
  DELETE FROM lines WHERE result IS NOT NULL;
)";
// A write-ahead log would be unsafe in a home folder that several machines share, and would keep disk space.
constexpr const char* kBatchesSettings =
    "PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = DELETE; PRAGMA synchronous = FULL;";

constexpr off_t kSpareBytes = 6 << 20;

std::shared_ptr<const int> open_lock_file(const fs::path& path) {
  fs::create_directories(fs::absolute(path).parent_path());
  const auto open_private = [&](const std::string& name) {
    const int descriptor = open(name.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (descriptor < 0) throw Error("cannot write {}: {}", name, std::strerror(errno));
    return descriptor;
  };
  if (!fs::exists(path)) close(open_private(path));
  return {new int(open_private(path.string() + ".lock")), [](const int* descriptor) {
            close(*descriptor);
            delete descriptor;
          }};
}

}  // namespace

StoreFile::StoreFile(const fs::path& path)
    : lock_file_(open_lock_file(path)),
      database_(path, {kBatchesVersion1, kBatchesVersion2}, kBatchesSettings) {
  try {
    // A file of version 1 must be rewritten once before it can give disk space back.
    if (database_.number("PRAGMA auto_vacuum") == 0) database_.run("VACUUM");
  } catch (const Error& error) {
    log::warning("{}; the file will not shrink until a later start", error.what());
  }
}

void StoreFile::grow(const std::function<void()>& work) const {
  for (off_t size = 0; (size = lseek(*lock_file_, 0, SEEK_END)) < kSpareBytes;) {
    const std::string zeros(kSpareBytes - size, '\0');
    if (write(*lock_file_, zeros.data(), zeros.size()) < 0)
      throw Error("cannot write beside {}: {}", database_.name(), std::strerror(errno));
  }
  database_.transact(work);
}

void StoreFile::shrink(const std::function<void()>& work) const {
  try {
    database_.transact(work);
  } catch (const Error&) {
    if (ftruncate(*lock_file_, 0) != 0) throw;
    database_.transact(work);
  }
}

bool StoreFile::claim(std::int64_t number) const {
  struct flock range{};
  range.l_type = F_WRLCK;
  range.l_start = number;
  range.l_len = 1;
  return fcntl(*lock_file_, F_SETLK, &range) == 0 || (errno != EAGAIN && errno != EACCES);
}

}  // namespace millrace::api
