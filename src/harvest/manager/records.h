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
  int stage = -1;                // The index of the only stage that may take it; negative for any.
  double memory_bytes = 0;       // On the stage's device; zero to have it measured.
  double host_memory_bytes = 0;  // Beside a GPU; zero for whatever the host can lend.
  double step_limit_s = 600;     // Of bubble time, for one step or init.
  int retries = 0;               // How often it may start over, if it is ended and cannot resume.
};

struct TaskStatus {
  std::string state = "submitted";
  std::string reason;
  std::string result;   // Once stopped: "finished", "failed", "killed", "ended" or "cancelled".
  std::string place;    // The stage that it is on; empty while queued.
  std::string run;      // Marks the processes of the run that is under way; empty if none is.
  std::string evicted;  // Why it was last evicted.
  int runs = 0;
  int retried = 0;
  int keeper = 0;   // The process that keeps this run,
  std::string gpu;  // and the GPU that the run is tied to, if any.
  int lost_keepers = 0;
  int kills = 0;                     // How often in a row its process was killed
  std::uint64_t killed_at_step = 0;  // with just this much progress.
  std::uint64_t steps = 0;
  double worked_s = 0;
  double earlier_worked_s = 0;  // Of that, in earlier runs;
  double lost_s = 0;            // and what was not kept.
  double step_s = 0;
  double memory_bytes = 0;  // The peak on its device.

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
  std::string result;  // As in TaskStatus, or "evicted" or "unstarted".
  std::string reason;
  bool may_have_finished = false;
  bool was_killed = false;  // By another program, or by the kernel for lack of memory.
  std::uint64_t steps = 0;
  double worked_s = 0;
  double step_s = 0;
};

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
  double start_s = 0;  // Like the spans, on the monotonic clock; in a shared queue, the time of day.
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

// Arguments and variables are any bytes but NUL, so they cannot go in JSON.
std::string pack(const std::vector<std::string>& words);
std::vector<std::string> unpack(std::string_view bytes);

// Defined for TaskSpec, TaskStatus, Outcome, Profile and StageRecord. decode() throws InputError naming
// `source`.
template <typename Record>
std::string encode(const Record& record);
template <typename Record>
Record decode(std::string_view text, std::string_view source);

}  // namespace millrace::harvest
