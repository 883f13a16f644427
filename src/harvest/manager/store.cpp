#include "harvest/manager/store.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include "base/error.h"
#include "base/system.h"
#include "harvest/client/descriptor.h"

namespace millrace::harvest {
namespace {

using database::Statement;

constexpr const char* kSchema = R"(
  CREATE TABLE tasks(id INTEGER PRIMARY KEY AUTOINCREMENT, spec TEXT, words BLOB, environment BLOB,
                     directory BLOB, status TEXT, stopped INTEGER DEFAULT 0, cancelled INTEGER DEFAULT 0);
  CREATE INDEX unfinished ON tasks(stopped);
  CREATE TABLE profiles(directory BLOB, words BLOB, profile TEXT, PRIMARY KEY(directory, words));
  CREATE TABLE stages(id TEXT PRIMARY KEY, record TEXT);
)";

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
  return {directory / "queue.sqlite", {kSchema}, "PRAGMA journal_mode = WAL;"};
}

}  // namespace

Store::Store(const fs::path& directory) : directory_(directory), database_(open_queue(directory)) {
  // Progress is written every second, and a power cut may lose the latest. add() alone waits for the disk.
  database_.run("PRAGMA synchronous = NORMAL");
  if (const std::string folder = environment("MILLRACE_HARVEST_QUEUE").value_or(""); !folder.empty()) {
    // The folder named may be a project's, whose permissions are not ours to change.
    const fs::path own = fs::absolute(folder) / std::format("queue-{}", geteuid());
    make_private(own);
    shared_.emplace(own);
  }
}

fs::path Store::task_folder(TaskId id) const {
  return shared_ ? shared_->task_folder(id) : directory_ / "tasks" / std::to_string(id);
}

TaskId Store::add(const TaskSpec& spec, const Command& command) {
  if (shared_) return shared_->add(spec, command);
  database_.run("PRAGMA synchronous = FULL");
  database_.run("INSERT INTO tasks(spec, words, environment, directory, status) VALUES(?, ?, ?, ?, ?)",
                encode(spec), pack(command.words), pack(command.environment), command.directory,
                encode(TaskStatus{}));
  return database_.last_row();
}

void Store::request_cancel(TaskId id) {
  if (shared_) return shared_->request_cancel(id);
  database_.run("UPDATE tasks SET cancelled = 1 WHERE id = ?", id);
}

void Store::update(const Task& task) {
  if (shared_) return shared_->update(task);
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
    tasks.push_back(
        {.id = rows.integer(0),
         .spec = decode<TaskSpec>(rows.bytes(1), database_.name()),
         .command = Command{unpack(rows.bytes(2)), unpack(rows.bytes(3)), std::string(rows.bytes(4))},
         .status = decode<TaskStatus>(rows.bytes(5), database_.name()),
         .cancelled = rows.integer(6) != 0});
  }
  return tasks;
}

std::vector<Task> Store::tasks() const {
  if (!shared_) return select_tasks("id > ?", 0);
  std::vector<Task> tasks;
  for (const TaskId id : shared_->ids()) {
    if (std::optional<Task> task = shared_->task(id)) tasks.push_back(std::move(*task));
  }
  return tasks;
}

std::vector<Task> Store::unfinished_tasks(const std::function<bool(TaskId)>& wanted) const {
  std::vector<Task> tasks;
  if (!shared_) {
    for (Statement rows(database_, "SELECT id FROM tasks WHERE stopped = 0"); rows.next();) {
      if (wanted(rows.integer(0))) tasks.push_back(task(rows.integer(0)));
    }
    return tasks;
  }
  for (const TaskId id : shared_->ids()) {
    if (!wanted(id) || !shared_->is_open(id) || shared_->owner(id).value_or(host_name()) != host_name())
      continue;
    if (std::optional<Task> task = shared_->task(id); task && task->status.state != "stopped")
      tasks.push_back(std::move(*task));
  }
  return tasks;
}

bool Store::is_cancelled(TaskId id) const {
  return shared_ ? shared_->is_cancelled(id)
                 : Statement(database_, "SELECT 1 FROM tasks WHERE id = ? AND cancelled = 1", id).next();
}

Task Store::task(TaskId id) const {
  if (std::optional<Task> task = shared_ ? shared_->task(id) : std::nullopt) return std::move(*task);
  std::vector<Task> found = shared_ ? std::vector<Task>() : select_tasks("id = ?", id);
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
  if (shared_) return shared_->save_stage(stage, kStagesKept);
  database_.run("REPLACE INTO stages VALUES(?, ?)", stage.id, encode(stage));
  database_.run("DELETE FROM stages WHERE id NOT IN (SELECT id FROM stages ORDER BY rowid DESC LIMIT ?)",
                std::int64_t{kStagesKept});
}

std::vector<StageRecord> Store::stages(bool of_this_host) const {
  if (shared_) return shared_->stages(of_this_host);
  std::vector<StageRecord> stages;
  for (Statement rows(database_, "SELECT record FROM stages ORDER BY id"); rows.next();) {
    stages.push_back(decode<StageRecord>(rows.bytes(0), database_.name()));
  }
  return stages;
}

}  // namespace millrace::harvest
