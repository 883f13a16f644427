#pragma once

#include "database/database.h"

namespace millrace::api {

// The SQLite file of uploads and batches, which all of a user's servers may have open at once. One thread may
// use it. Failures throw Error.
class StoreFile {
 public:
  // Makes the file so that only this user can read it, or brings an older one up to date.
  explicit StoreFile(const fs::path& path);

  [[nodiscard]] const database::Database& database() const { return database_; }

  // Even deleting needs some room on the disk, so a few megabytes are set aside. A transaction that adds to
  // the file fails unless they are there, and one that leads to less may use them.
  void grow(const std::function<void()>& work) const;
  void shrink(const std::function<void()>& work) const;

  // Whether this process, and no other, may run the batch of that number. It stays so until the process ends.
  [[nodiscard]] bool claim(std::int64_t number) const;

 private:
  // A file beside the database. Its bytes are the room that is set aside, and locks on them are the claims.
  std::shared_ptr<const int> lock_file_;
  database::Database database_;
};

}  // namespace millrace::api
