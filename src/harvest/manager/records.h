#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "harvest/policy/history.h"
#include "harvest/policy/placement.h"

// What the store keeps about tasks and stages.
namespace millrace::harvest {

struct Command {
  std::vector<std::string> words;
  std::vector<std::string> environment;
  std::string directory;
};

struct TaskSpec {
  std::string name;
  bool imperative = false;
  int priority = 0;
  int stage = -1;           // The index of the only stage that may take the task; negative for any stage.
  double memory_bytes = 0;  // The task's memory on the stage's device, or zero to have it measured.
  // The host memory of a task on a GPU stage, or zero for whatever the host can lend.
  double host_memory_bytes = 0;
  double step_limit_s = 600;  // The most bubble time that one step or init may take.
  int retries = 0;            // How often the task may start over, if it is ended and cannot resume.
};

struct TaskStatus {
  std::string state = "submitted";
  std::string reason;
  std::string result;   // How the task stopped: "finished", "failed", "killed", "ended" or "cancelled".
  std::string place;    // The stage that the task is on; empty while it is queued.
  std::string run;      // The id that marks the processes of the run under way; empty if there is none.
  std::string evicted;  // Why the task was last evicted.
  int runs = 0;
  int retried = 0;
  int keeper = 0;   // The process id of this run's keeper.
  std::string gpu;  // The GPU that this run is tied to, if any.
  int lost_keepers = 0;
  int kills = 0;  // How many times in a row the task's process was killed at `killed_at_step`.
  std::uint64_t killed_at_step = 0;  // The task's progress, in steps, when its process was last killed.
  std::uint64_t steps = 0;
  double worked_s = 0;
  double earlier_worked_s = 0;  // The part of `worked_s` that was done in earlier runs.
  double lost_s = 0;            // The part of `worked_s` whose progress was not kept.
  double step_s = 0;
  double memory_bytes = 0;  // The task's peak memory on its device.

  bool operator==(const TaskStatus&) const = default;
};

struct Task {
  TaskId id = 0;
  TaskSpec spec;
  Command command;
  TaskStatus status;
  bool cancelled = false;
};

// How one run of a task ended. Its keeper writes this to a file, so that it survives the manager.
struct Outcome {
  int version = 1;
  std::string result;  // One of the values of TaskStatus::result, or "evicted" or "unstarted".
  std::string reason;
  bool may_have_finished = false;
  bool was_killed = false;  // Whether another program killed the task, or the kernel did for lack of memory.
  std::uint64_t steps = 0;
  double worked_s = 0;
  double step_s = 0;
};

// A command's measured step time and memory.
struct Profile {
  double step_s = 0;
  double memory_bytes = 0;
};

struct LabelRecord {
  std::string name;
  std::uint64_t count = 0;
  double total_s = 0;
  double expected_s = 0;
  double free_bytes = 0;
};

struct SpanRecord {
  double start_s = 0;
  double end_s = 0;
  std::string name;
};

struct StageRecord {
  std::string id;
  std::string job;
  std::string device;
  int index = 0;
  bool attached = false;
  // This time and those of the spans are on the monotonic clock, or in a shared queue are the time of day.
  double start_s = 0;
  double seconds = 0;
  double bubble_s = 0;
  double harvested_s = 0;
  double budget = 0;
  double delay_s = 0;
  double held_s = 0;
  std::uint64_t overruns = 0;
  Moments delay_share;
  Moments steps_alone;
  Moments steps_harvested;
  std::vector<LabelRecord> labels;
  std::vector<SpanRecord> bubbles;
  std::vector<SpanRecord> work;
};

// These functions turn a list of arguments or variables into bytes and back. Such words may hold any byte but
// NUL, so they cannot go in JSON.
std::string pack(const std::vector<std::string>& words);
std::vector<std::string> unpack(std::string_view bytes);

// Defined for TaskSpec, TaskStatus, Outcome, Profile and StageRecord. decode() throws InputError naming
// `source`.
template <typename Record>
std::string encode(const Record& record);
template <typename Record>
Record decode(std::string_view text, std::string_view source);

}  // namespace millrace::harvest
