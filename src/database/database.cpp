#include "database/database.h"

#include <sqlite3.h>

#include "base/error.h"

namespace millrace::database {

Database::Database(const fs::path& path, const std::vector<std::string>& steps, const std::string& settings)
    : handle_(nullptr, sqlite3_close) {
  sqlite3* opened = nullptr;
  const int status = sqlite3_open(path.c_str(), &opened);
  handle_.reset(opened);
  if (status != SQLITE_OK) throw Error("cannot open {}: {}", path.string(), sqlite3_errstr(status));
  sqlite3_busy_timeout(opened, 10'000);
  const auto execute = [&](const std::string& sql) {
    if (sqlite3_exec(opened, sql.c_str(), nullptr, nullptr, nullptr) != SQLITE_OK)
      throw Error("cannot set up {}: {}", path.string(), sqlite3_errmsg(opened));
  };
  const auto version = [&] { return static_cast<std::size_t>(number("PRAGMA user_version")); };
  if (version() > steps.size())
    throw Error("{} has format {}, and this Millrace reads up to {}", path.string(), version(), steps.size());
  execute("PRAGMA secure_delete = ON; " + settings);
  if (version() == steps.size()) return;
  transact([&] {
    for (std::size_t step = version(); step < steps.size(); ++step)
      execute(std::format("{} PRAGMA user_version = {};", steps[step], step + 1));
  });
}

std::string Database::name() const { return sqlite3_db_filename(handle_.get(), "main"); }

std::int64_t Database::last_row() const { return sqlite3_last_insert_rowid(handle_.get()); }

void Database::transact(const std::function<void()>& work) const {
  run("BEGIN IMMEDIATE");
  try {
    work();
    run("COMMIT");
  } catch (...) {
    sqlite3_exec(handle_.get(), "ROLLBACK", nullptr, nullptr, nullptr);
    throw;
  }
}

void Statement::prepare(const std::string& sql) {
  sqlite3_stmt* prepared = nullptr;
  if (sqlite3_prepare_v2(database_.handle_.get(), sql.c_str(), -1, &prepared, nullptr) != SQLITE_OK) fail();
  statement_.reset(prepared, sqlite3_finalize);
}

bool Statement::next() {
  const int status = sqlite3_step(statement_.get());
  if (status != SQLITE_ROW && status != SQLITE_DONE) fail();
  return status == SQLITE_ROW;
}

std::int64_t Statement::integer(int column) const { return sqlite3_column_int64(statement_.get(), column); }

std::string_view Statement::bytes(int column) const {
  const auto* data = static_cast<const char*>(sqlite3_column_blob(statement_.get(), column));
  return {data, static_cast<std::size_t>(sqlite3_column_bytes(statement_.get(), column))};
}

void Statement::bind(int place, std::int64_t value) { sqlite3_bind_int64(statement_.get(), place, value); }

void Statement::bind(int place, std::string_view value) {
  // SQLite would bind a null pointer as NULL, not as an empty value.
  const char* data = value.empty() ? "" : value.data();
  // NOLINTNEXTLINE(performance-no-int-to-ptr): SQLITE_TRANSIENT is a cast.
  if (sqlite3_bind_blob64(statement_.get(), place, data, value.size(), SQLITE_TRANSIENT) != SQLITE_OK) fail();
}

void Statement::fail() const {
  throw Error("{}: {}", database_.name(), sqlite3_errmsg(database_.handle_.get()));
}

}  // namespace millrace::database
