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

  // These functions run `work` in a transaction. Even deleting needs some room on the disk, so a few
  // megabytes are set aside. grow() fails unless that room is there, and shrink() may use it.
  void grow(const std::function<void()>& work) const;
  void shrink(const std::function<void()>& work) const;

  // Tries to claim the batch of this number, so that no other process may run it, and returns whether this
  // process has it. A claim lasts until the process ends.
  [[nodiscard]] bool claim(std::int64_t number) const;

 private:
  // A file beside the database. Its bytes are the room that is set aside, and locks on them are the claims.
  std::shared_ptr<const int> lock_file_;
  database::Database database_;
};

}  // namespace millrace::api
