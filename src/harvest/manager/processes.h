#pragma once

#include <sys/types.h>

#include <span>
#include <string>
#include <string_view>
#include <vector>

// What /proc says about processes. A process may vanish at any moment, and then counts as empty.
namespace millrace::harvest {

// Returns the descendants of `root`, with parents before their children.
std::vector<pid_t> descendants(pid_t root);

// Memory that the kernel cannot drop: heap and shared memory, but not mapped files. The quick count takes
// pages that forked children still share once for each; the exact one walks their page tables.
double resident_bytes(std::span<const pid_t> processes);
double exact_resident_bytes(std::span<const pid_t> processes);

// Returns the CPU time of the processes, including that of the children that they have reaped.
double tree_cpu_seconds(std::span<const pid_t> processes);
double cpu_seconds(pid_t process);

// Returns those of `processes` that have a GPU open.
std::vector<pid_t> gpu_users(std::vector<pid_t> processes);
std::vector<pid_t> threads_of(pid_t process);

// How long all of a process's threads together have waited for a core.
double process_queued_seconds(pid_t process);

// Every process of one run of a task has this variable, unless it cleared its environment.
inline constexpr const char* kRunVariable = "MILLRACE_TASK_RUN";
// Kills what is left of a run whose keeper was itself killed.
void kill_run(const std::string& run);

}  // namespace millrace::harvest
