#include "harvest/manager/store.h"

#include <fcntl.h>
#include <sqlite3.h>
#include <sys/file.h>
#include <sys/stat.h>

#include "base/error.h"
#include "harvest/client/descriptor.h"

namespace millrace::harvest {
namespace {

constexpr int kSchemaVersion = 1;
constexpr const char* kSchema = R"(
  PRAGMA journal_mode = WAL;
  BEGIN;
  CREATE TABLE tasks(id INTEGER PRIMARY KEY AUTOINCREMENT, spec TEXT, words BLOB, environment BLOB,
                     directory BLOB, status TEXT, stopped INTEGER DEFAULT 0, cancelled INTEGER DEFAULT 0);
  CREATE INDEX unfinished ON tasks(stopped);
  CREATE TABLE profiles(directory BLOB, words BLOB, profile TEXT, PRIMARY KEY(directory, words));
  CREATE TABLE stages(id TEXT PRIMARY KEY, record TEXT);
  PRAGMA user_version = 1;
  COMMIT;
)";

// Arguments and variables are any bytes but NUL, so they cannot go in JSON.
std::string pack(const std::vector<std::string>& words) {
  std::string bytes;
  for (const std::string& word : words) bytes += word + '\0';
  return bytes;
}

std::vector<std::string> unpack(std::string_view bytes) {
  std::vector<std::string> words;
  for (std::size_t end; (end = bytes.find('\0')) != std::string_view::npos; bytes.remove_prefix(end + 1)) {
    words.emplace_back(bytes.substr(0, end));
  }
  return words;
}

void make_private(const fs::path& directory) {
  std::error_code error;
  fs::create_directories(directory, error);
  struct stat status{};
  if (stat(directory.c_str(), &status) != 0)
    throw Error("cannot make {}: {}", directory.string(), error.message());
  if (status.st_uid != geteuid())
    throw Error("{} belongs to another user; set MILLRACE_HOME", directory.string());
  fs::permissions(directory, fs::perms::owner_all);
}

}  // namespace

class Store::Statement {
 public:
  template <typename... Values>
  Statement(const Store& store, const std::string& sql, const Values&... values)
      : database_(store.database_.get()) {
    sqlite3_stmt* prepared = nullptr;
    if (sqlite3_prepare_v2(database_, sql.c_str(), -1, &prepared, nullptr) != SQLITE_OK) fail();
    statement_.reset(prepared);
    [[maybe_unused]] int place = 0;
    (bind(++place, values), ...);
  }

  // Runs the statement; true while it has a row to give.
  bool next() {
    const int status = sqlite3_step(statement_.get());
    if (status != SQLITE_ROW && status != SQLITE_DONE) fail();
    return status == SQLITE_ROW;
  }

  [[nodiscard]] std::int64_t integer(int column) const {
    return sqlite3_column_int64(statement_.get(), column);
  }

  [[nodiscard]] std::string_view bytes(int column) const {
    const auto* data = static_cast<const char*>(sqlite3_column_blob(statement_.get(), column));
    return {data, static_cast<std::size_t>(sqlite3_column_bytes(statement_.get(), column))};
  }

  template <typename Record>
  [[nodiscard]] Record record(int column) const {
    return decode<Record>(bytes(column), sqlite3_db_filename(database_, "main"));
  }

 private:
  void bind(int place, std::int64_t value) { sqlite3_bind_int64(statement_.get(), place, value); }
  void bind(int place, const std::string& value) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): SQLITE_TRANSIENT is a cast.
    sqlite3_bind_blob(statement_.get(), place, value.data(), static_cast<int>(value.size()),
                      SQLITE_TRANSIENT);
  }
  [[noreturn]] void fail() const {
    throw Error("{}: {}", sqlite3_db_filename(database_, "main"), sqlite3_errmsg(database_));
  }

  sqlite3* database_;
  std::unique_ptr<sqlite3_stmt, int (*)(sqlite3_stmt*)> statement_{nullptr, sqlite3_finalize};
};

Store::Store(const fs::path& directory) : directory_(directory), database_(nullptr, sqlite3_close) {
  make_private(directory);
  const fs::path path = directory / "queue.sqlite";
  // SQLite does not wait its turn when two first users change the journal mode at once.
  const Descriptor first_use(open((directory / "queue.lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  flock(first_use.get(), LOCK_EX);
  sqlite3* opened = nullptr;
  const int status = sqlite3_open(path.c_str(), &opened);
  database_.reset(opened);
  if (status != SQLITE_OK) throw Error("cannot open {}: {}", path.string(), sqlite3_errstr(status));
  sqlite3_busy_timeout(opened, 10'000);
  const std::int64_t version = [&] {
    Statement query(*this, "PRAGMA user_version");
    return query.next() ? query.integer(0) : 0;
  }();
  if (version > kSchemaVersion) {
    throw Error("{} has format {}, and this Millrace reads up to {}", path.string(), version, kSchemaVersion);
  }
  if (version == 0 && sqlite3_exec(opened, kSchema, nullptr, nullptr, nullptr) != SQLITE_OK) {
    throw Error("cannot set up {}: {}", path.string(), sqlite3_errmsg(opened));
  }
  // Progress is written every second, and a power cut may lose the latest. add() alone waits for the disk.
  Statement(*this, "PRAGMA synchronous = NORMAL").next();
  Statement(*this, "PRAGMA secure_delete = ON").next();
}

fs::path Store::task_folder(TaskId id) const { return directory_ / "tasks" / std::to_string(id); }

TaskId Store::add(const TaskSpec& spec, const Command& command) {
  Statement(*this, "PRAGMA synchronous = FULL").next();
  Statement(*this, "INSERT INTO tasks(spec, words, environment, directory, status) VALUES(?, ?, ?, ?, ?)",
            encode(spec), pack(command.words), pack(command.environment), command.directory,
            encode(TaskStatus{}))
      .next();
  return sqlite3_last_insert_rowid(database_.get());
}

void Store::request_cancel(TaskId id) {
  Statement(*this, "UPDATE tasks SET cancelled = 1 WHERE id = ?", id).next();
}

void Store::update(const Task& task) {
  const char* ending = task.status.state == "stopped" ? ", stopped = 1, environment = ''" : "";
  Statement(*this, std::format("UPDATE tasks SET status = ?{} WHERE id = ?", ending), encode(task.status),
            task.id)
      .next();
}

std::vector<Task> Store::select_tasks(const char* condition, std::int64_t value) const {
  Statement rows(*this,
                 std::format("SELECT id, spec, words, environment, directory, status, cancelled FROM tasks "
                             "WHERE {} ORDER BY id",
                             condition),
                 value);
  std::vector<Task> tasks;
  while (rows.next()) {
    tasks.push_back({.id = rows.integer(0),
                     .spec = rows.record<TaskSpec>(1),
                     .command = {unpack(rows.bytes(2)), unpack(rows.bytes(3)), std::string(rows.bytes(4))},
                     .status = rows.record<TaskStatus>(5),
                     .cancelled = rows.integer(6) != 0});
  }
  return tasks;
}

std::vector<Task> Store::tasks() const { return select_tasks("id > ?", 0); }

std::vector<Task> Store::unfinished_tasks(TaskId after) const {
  return select_tasks("stopped = 0 AND id > ?", after);
}

std::vector<TaskId> Store::pending_cancels() const {
  std::vector<TaskId> ids;
  for (Statement rows(*this, "SELECT id FROM tasks WHERE stopped = 0 AND cancelled = 1"); rows.next();) {
    ids.push_back(rows.integer(0));
  }
  return ids;
}

Task Store::task(TaskId id) const {
  std::vector<Task> found = select_tasks("id = ?", id);
  if (found.empty()) throw InputError("there is no task {}; `millrace harvest list` shows the ids", id);
  return std::move(found.front());
}

void Store::save_profile(const Command& command, const Profile& profile) {
  Statement(*this, "REPLACE INTO profiles VALUES(?, ?, ?)", command.directory, pack(command.words),
            encode(profile))
      .next();
}

std::optional<Profile> Store::profile(const Command& command) const {
  Statement row(*this, "SELECT profile FROM profiles WHERE directory = ? AND words = ?", command.directory,
                pack(command.words));
  return row.next() ? std::optional(row.record<Profile>(0)) : std::nullopt;
}

void Store::save_stage(const StageRecord& stage) {
  Statement(*this, "REPLACE INTO stages VALUES(?, ?)", stage.id, encode(stage)).next();
  Statement(*this, "DELETE FROM stages WHERE id NOT IN (SELECT id FROM stages ORDER BY rowid DESC LIMIT ?)",
            std::int64_t{kStagesKept})
      .next();
}

std::vector<StageRecord> Store::stages() const {
  std::vector<StageRecord> stages;
  for (Statement rows(*this, "SELECT record FROM stages ORDER BY id"); rows.next();) {
    stages.push_back(rows.record<StageRecord>(0));
  }
  return stages;
}

}  // namespace millrace::harvest
