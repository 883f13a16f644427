#pragma once

#include <fstream>

#include "base/files.h"
#include "millrace/task.h"

namespace millrace::harvest {

// What a task saved last. A save that is cut short leaves the one before it in force.
class Checkpoint {
 public:
  explicit Checkpoint(const fs::path& task_folder) : root_(task_folder / "saved") {
    int version = 0;
    std::ifstream(root_ / "latest") >> version >> generation_ >> steps_;
    if (version != kVersion) generation_ = steps_ = 0;
  }

  [[nodiscard]] bool exists() const { return generation_ > 0; }
  [[nodiscard]] std::uint64_t steps() const { return steps_; }

  void restore(IterativeTask& task) const {
    if (exists()) task.restore(folder(generation_));
  }

  void save(IterativeTask& task, std::uint64_t steps) {
    if (exists() && steps == steps_) return;
    const fs::path next = folder(generation_ + 1);
    fs::remove_all(next);
    fs::create_directories(next);
    if (!task.save(next)) return;
    write_file(root_ / "latest", std::format("{} {} {}\n", kVersion, generation_ + 1, steps));
    steps_ = steps;
    fs::remove_all(folder(generation_++));
  }

  // Invalidates the last save, so that a task which has finished cannot be resumed.
  void withdraw() const { fs::remove(root_ / "latest"); }

 private:
  static constexpr int kVersion = 1;

  [[nodiscard]] fs::path folder(std::uint64_t generation) const { return root_ / std::to_string(generation); }

  fs::path root_;
  std::uint64_t generation_ = 0;
  std::uint64_t steps_ = 0;
};

}  // namespace millrace::harvest
