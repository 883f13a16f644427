#include "harvest/manager/store.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include "base/error.h"
#include "harvest/client/descriptor.h"

namespace millrace::harvest {
namespace {

using database::Statement;

constexpr int kSchemaVersion = 1;
constexpr const char* kSchema = R"(
  CREATE TABLE tasks(id INTEGER PRIMARY KEY AUTOINCREMENT, spec TEXT, words BLOB, environment BLOB,
                     directory BLOB, status TEXT, stopped INTEGER DEFAULT 0, cancelled INTEGER DEFAULT 0);
  CREATE INDEX unfinished ON tasks(stopped);
  CREATE TABLE profiles(directory BLOB, words BLOB, profile TEXT, PRIMARY KEY(directory, words));
  CREATE TABLE stages(id TEXT PRIMARY KEY, record TEXT);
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

database::Database open_queue(const fs::path& directory) {
  make_private(directory);
  // SQLite does not wait its turn when two first users change the journal mode at once.
  const Descriptor first_use(open((directory / "queue.lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  flock(first_use.get(), LOCK_EX);
  return {directory / "queue.sqlite", kSchemaVersion, kSchema};
}

}  // namespace

Store::Store(const fs::path& directory) : directory_(directory), database_(open_queue(directory)) {
  // Progress is written every second, and a power cut may lose the latest. add() alone waits for the disk.
  database_.run("PRAGMA synchronous = NORMAL");
}

fs::path Store::task_folder(TaskId id) const { return directory_ / "tasks" / std::to_string(id); }

TaskId Store::add(const TaskSpec& spec, const Command& command) {
  database_.run("PRAGMA synchronous = FULL");
  database_.run("INSERT INTO tasks(spec, words, environment, directory, status) VALUES(?, ?, ?, ?, ?)",
                encode(spec), pack(command.words), pack(command.environment), command.directory,
                encode(TaskStatus{}));
  return database_.last_row();
}

void Store::request_cancel(TaskId id) { database_.run("UPDATE tasks SET cancelled = 1 WHERE id = ?", id); }

void Store::update(const Task& task) {
  const char* ending = task.status.state == "stopped" ? ", stopped = 1, environment = ''" : "";
  database_.run(std::format("UPDATE tasks SET status = ?{} WHERE id = ?", ending), encode(task.status),
                task.id);
}

std::vector<Task> Store::select_tasks(const char* condition, std::int64_t value) const {
  Statement rows(database_,
                 std::format("SELECT id, spec, words, environment, directory, status, cancelled FROM tasks "
                             "WHERE {} ORDER BY id",
                             condition),
                 value);
  std::vector<Task> tasks;
  while (rows.next()) {
    tasks.push_back({.id = rows.integer(0),
                     .spec = decode<TaskSpec>(rows.bytes(1), database_.name()),
                     .command = {unpack(rows.bytes(2)), unpack(rows.bytes(3)), std::string(rows.bytes(4))},
                     .status = decode<TaskStatus>(rows.bytes(5), database_.name()),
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
  for (Statement rows(database_, "SELECT id FROM tasks WHERE stopped = 0 AND cancelled = 1"); rows.next();) {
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
  database_.run("REPLACE INTO profiles VALUES(?, ?, ?)", command.directory, pack(command.words),
                encode(profile));
}

std::optional<Profile> Store::profile(const Command& command) const {
  Statement row(database_, "SELECT profile FROM profiles WHERE directory = ? AND words = ?",
                command.directory, pack(command.words));
  return row.next() ? std::optional(decode<Profile>(row.bytes(0), database_.name())) : std::nullopt;
}

void Store::save_stage(const StageRecord& stage) {
  database_.run("REPLACE INTO stages VALUES(?, ?)", stage.id, encode(stage));
  database_.run("DELETE FROM stages WHERE id NOT IN (SELECT id FROM stages ORDER BY rowid DESC LIMIT ?)",
                std::int64_t{kStagesKept});
}

std::vector<StageRecord> Store::stages() const {
  std::vector<StageRecord> stages;
  for (Statement rows(database_, "SELECT record FROM stages ORDER BY id"); rows.next();) {
    stages.push_back(decode<StageRecord>(rows.bytes(0), database_.name()));
  }
  return stages;
}

}  // namespace millrace::harvest
