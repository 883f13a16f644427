#pragma once

#include <functional>
#include <optional>

#include "base/files.h"
#include "database/database.h"
#include "harvest/manager/shared_queue.h"

namespace millrace::harvest {

// The queue and its history, in SQLite, inside a folder that only this user can enter. The command line adds
// tasks and asks for their cancellation; only the manager writes their status. Failures throw Error.
// Where $MILLRACE_HARVEST_QUEUE names a folder, tasks and stages are kept there instead.
class Store {
 public:
  explicit Store(const fs::path& directory);

  [[nodiscard]] const fs::path& directory() const { return directory_; }
  // Returns the folder that holds the task's log, what it saved, and whatever it writes to
  // $MILLRACE_TASK_DIR.
  [[nodiscard]] fs::path task_folder(TaskId id) const;

  TaskId add(const TaskSpec& spec, const Command& command);
  void request_cancel(TaskId id);
  // Writes the task's status. Once the task has stopped, this forgets its environment, which may hold
  // secrets.
  void update(const Task& task);

  [[nodiscard]] std::vector<Task> tasks() const;
  // Returns the unfinished tasks that are `wanted` and that no other host has claimed.
  [[nodiscard]] std::vector<Task> unfinished_tasks(const std::function<bool(TaskId)>& wanted) const;
  [[nodiscard]] bool is_cancelled(TaskId id) const;
  // Only a shared queue has unclaimed tasks. In a host's own queue, every task counts as claimed.
  [[nodiscard]] bool is_shared() const { return shared_.has_value(); }
  [[nodiscard]] bool is_claimed(TaskId id) const { return !shared_ || shared_->owner(id); }
  [[nodiscard]] bool claim(TaskId id) const { return !shared_ || shared_->claim(id); }
  // Throws InputError if there is no such task.
  [[nodiscard]] Task task(TaskId id) const;

  void save_profile(const Command& command, const Profile& profile);
  [[nodiscard]] std::optional<Profile> profile(const Command& command) const;

  // Saves a stage's record, and keeps only the latest kStagesKept records.
  void save_stage(const StageRecord& stage);
  [[nodiscard]] std::vector<StageRecord> stages(bool of_this_host = false) const;
  static constexpr int kStagesKept = 256;

 private:
  [[nodiscard]] std::vector<Task> select_tasks(const char* condition, std::int64_t value) const;

  fs::path directory_;
  database::Database database_;
  std::optional<SharedQueue> shared_;
};

}  // namespace millrace::harvest
