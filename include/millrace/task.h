#pragma once

#include <filesystem>

namespace millrace::harvest {

// A side task that works in short steps. Every hook is called on the thread that called run(), and an
// exception from any but save() ends the task.
//
//   submitted --create--> created --init--> paused --start--> running --pause--> paused ... --stop--> stopped
class IterativeTask {
 public:
  virtual ~IterativeTask() = default;

  // Loads what the task needs into host memory. It runs outside bubbles, so it must leave the device alone.
  virtual void create() {}
  // Moves the task's state to the device, inside a bubble.
  virtual void init() {}
  // start() is called before the first step of a run of steps, and pause() after the last.
  virtual void start() {}
  virtual void pause() {}
  // Does one unit of work, and returns false when the task is finished. run() waits for the CUDA work that a
  // step queues.
  virtual bool step() = 0;
  // Releases everything, whether the task finished, was cancelled or was ended.
  virtual void stop() {}

  // Between steps, before the task is parked or ended: writes its progress into the empty `folder` and
  // returns true. Only a task that has saved is started again if its process must end.
  virtual bool save(const std::filesystem::path& /*folder*/) { return false; }
  // Reads back what save() wrote. It is called after init(), if an earlier run saved.
  virtual void restore(const std::filesystem::path& /*folder*/) {}
};

// Runs `task` in bubbles if the manager started this process, and otherwise straight through. Returns true
// once it has finished. False means that it was ended or cancelled, and the program should exit. Its
// status is then never 0.
[[nodiscard]] bool run(IterativeTask& task);

}  // namespace millrace::harvest
