#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"

struct sqlite3;
struct sqlite3_stmt;

namespace millrace::database {

// An SQLite file, for one thread at a time. Every failure throws Error, naming the file.
class Database {
 public:
  // `steps[n]` is the SQL that upgrades the file from version n to n + 1, and a new file is version 0. A file
  // of a later version than the steps reach is refused. `settings` are pragmas, which are run first.
  Database(const fs::path& path, const std::vector<std::string>& steps, const std::string& settings);

  // Runs a query, and returns the first column of its first row, or 0 if there is no row.
  template <typename... Values>
  [[nodiscard]] std::int64_t number(const std::string& sql, const Values&... values) const;
  [[nodiscard]] std::string name() const;
  [[nodiscard]] std::int64_t last_row() const;
  // Runs `work` in a transaction: all of its changes are kept, or none if it throws.
  void transact(const std::function<void()>& work) const;

  template <typename... Values>
  void run(const std::string& sql, const Values&... values) const;

 private:
  friend class Statement;
  std::unique_ptr<sqlite3, int (*)(sqlite3*)> handle_;
};

// A prepared SQL statement, whose parameters and columns are integers or bytes.
class Statement {
 public:
  template <typename... Values>
  Statement(const Database& database, const std::string& sql, const Values&... values) : database_(database) {
    prepare(sql);
    [[maybe_unused]] int place = 0;
    (bind(++place, values), ...);
  }

  // Runs the statement; true while it has a row to give.
  bool next();
  [[nodiscard]] std::int64_t integer(int column) const;
  [[nodiscard]] std::string_view bytes(int column) const;  // The view is valid until next() is called.

 private:
  void prepare(const std::string& sql);
  void bind(int place, std::int64_t value);
  void bind(int place, std::string_view value);
  [[noreturn]] void fail() const;

  const Database& database_;
  std::shared_ptr<sqlite3_stmt> statement_;
};

template <typename... Values>
void Database::run(const std::string& sql, const Values&... values) const {
  Statement(*this, sql, values...).next();
}

template <typename... Values>
std::int64_t Database::number(const std::string& sql, const Values&... values) const {
  Statement query(*this, sql, values...);
  return query.next() ? query.integer(0) : 0;
}

}  // namespace millrace::database
