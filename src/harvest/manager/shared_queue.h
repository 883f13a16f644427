#pragma once

#include <optional>

#include "base/files.h"
#include "harvest/manager/records.h"

namespace millrace::harvest {

// A queue for all the hosts that see one folder. It is plain files, since SQLite's locks do not hold on
// network file systems. A task belongs to the host that first links its name into the task's folder, and only
// that host writes its status.
class SharedQueue {
 public:
  explicit SharedQueue(fs::path folder);

  [[nodiscard]] fs::path task_folder(TaskId id) const { return folder_ / "tasks" / std::to_string(id); }
  [[nodiscard]] std::vector<TaskId> ids() const;
  // Returns nothing while the task is still being added.
  [[nodiscard]] std::optional<Task> task(TaskId id) const;
  [[nodiscard]] std::optional<std::string> owner(TaskId id) const;
  [[nodiscard]] bool is_cancelled(TaskId id) const { return fs::exists(task_folder(id) / "cancel"); }
  // Whether the task has yet to stop. Its environment file is removed when it stops.
  [[nodiscard]] bool is_open(TaskId id) const { return fs::exists(task_folder(id) / "environment"); }
  [[nodiscard]] std::vector<StageRecord> stages(bool of_this_host) const;

  [[nodiscard]] TaskId add(const TaskSpec& spec, const Command& command) const;
  [[nodiscard]] bool claim(TaskId id) const;
  void request_cancel(TaskId id) const { write_file(task_folder(id) / "cancel", "", 0600); }
  void update(const Task& task) const;
  // Saves a stage's record, and keeps only the latest `kept` records of this host.
  void save_stage(const StageRecord& stage, std::size_t kept) const;

 private:
  fs::path folder_;
};

}  // namespace millrace::harvest
