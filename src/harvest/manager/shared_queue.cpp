#include "harvest/manager/shared_queue.h"

#include <algorithm>

#include "base/system.h"
#include "base/system_files.h"
#include "base/text.h"
#include "harvest/manager/processes.h"

namespace millrace::harvest {

SharedQueue::SharedQueue(fs::path folder) : folder_(std::move(folder)) {
  for (const char* part : {"tasks", "stages"}) fs::create_directories(folder_ / part);
}

std::vector<TaskId> SharedQueue::ids() const {
  std::vector<TaskId> ids;
  for (const auto& entry : fs::directory_iterator(folder_ / "tasks")) {
    if (const auto id = parse_number(entry.path().filename().string()))
      ids.push_back(static_cast<TaskId>(*id));
  }
  std::ranges::sort(ids);
  return ids;
}

std::optional<Task> SharedQueue::task(TaskId id) const {
  const fs::path folder = task_folder(id);
  if (!fs::exists(folder / "status.json")) return std::nullopt;
  const auto bytes = [&](const char* name) { return read_system_file(folder / name); };
  Task task{.id = id,
            .spec = decode<TaskSpec>(bytes("spec.json"), (folder / "spec.json").string()),
            .command = Command{unpack(bytes("words")), unpack(bytes("environment")), bytes("directory")},
            .status = decode<TaskStatus>(bytes("status.json"), (folder / "status.json").string()),
            .cancelled = is_cancelled(id)};
  if (!owner(id) && task.status.reason.empty()) task.status.reason = "no host has a stage for it yet";
  if (!task.status.place.empty() && owner(id) != host_name())
    task.status.place += " on " + owner(id).value_or("");
  return task;
}

std::optional<std::string> SharedQueue::owner(TaskId id) const {
  std::error_code unowned;
  const fs::path host = fs::read_symlink(task_folder(id) / "host", unowned);
  return unowned ? std::nullopt : std::optional(host.string());
}

std::vector<StageRecord> SharedQueue::stages(bool of_this_host) const {
  std::vector<StageRecord> stages;
  for (const auto& entry : fs::recursive_directory_iterator(folder_ / "stages")) {
    const fs::path& path = entry.path();
    if (path.extension() == ".json" && (!of_this_host || path.parent_path().filename() == host_name()))
      stages.push_back(decode<StageRecord>(read_text(path), path.string()));
  }
  std::ranges::sort(stages, {}, &StageRecord::id);
  return stages;
}

TaskId SharedQueue::add(const TaskSpec& spec, const Command& command) const {
  const std::vector<TaskId> taken = ids();
  TaskId id = taken.empty() ? 1 : taken.back() + 1;
  while (!fs::create_directory(task_folder(id))) ++id;
  const auto write = [&](const char* name, const std::string& bytes) {
    write_file(task_folder(id) / name, bytes, 0600);
  };
  write("spec.json", encode(spec));
  write("words", pack(command.words));
  write("directory", command.directory);
  write("environment", pack(command.environment));
  write("status.json", encode(TaskStatus{}));
  return id;
}

bool SharedQueue::claim(TaskId id) const {
  std::error_code taken;
  fs::create_symlink(host_name(), task_folder(id) / "host", taken);
  return owner(id) == host_name();
}

void SharedQueue::update(const Task& task) const {
  write_file(task_folder(task.id) / "status.json", encode(task.status), 0600);
  if (task.status.state == "stopped") fs::remove(task_folder(task.id) / "environment");
}

void SharedQueue::save_stage(const StageRecord& stage, std::size_t kept) const {
  const fs::path own = folder_ / "stages" / host_name();
  const fs::path file = own / (stage.id + ".json");
  if (!fs::exists(file)) {
    fs::create_directories(own);
    std::vector<fs::path> earlier(fs::directory_iterator(own), fs::directory_iterator{});
    // A stage's id starts with the time, so this puts the newest first.
    std::ranges::sort(earlier, std::greater{});
    for (std::size_t i = kept - 1; i < earlier.size(); ++i) fs::remove(earlier[i]);
  }
  write_file(file, encode(stage), 0600);
}

}  // namespace millrace::harvest
