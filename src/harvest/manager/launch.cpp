#include "harvest/manager/launch.h"

#include <fcntl.h>
#include <sys/prctl.h>

#include <csignal>
#include <cstdlib>

#include "base/error.h"
#include "base/system.h"
#include "harvest/manager/mps.h"
#include "harvest/manager/processes.h"

namespace millrace::harvest {
namespace {

bool write_system_file(const char* path, std::string_view text) {
  const Descriptor file(open(path, O_WRONLY | O_CLOEXEC));
  return file && write(file.get(), text.data(), text.size()) == std::ssize(text);
}

void set(const char* name, const std::string& value) { setenv(name, value.c_str(), 1); }

// The submitter's variables, with those that say where the task runs.
void set_environment(const Launch& launch, const StageInfo& stage, pid_t keeper) {
  const bool mps = stage.kind == DeviceKind::kCuda && mps_is_running();
  const std::optional<std::string> mps_pipes = environment("CUDA_MPS_PIPE_DIRECTORY");
  clearenv();
  for (const std::string& variable : launch.task.command.environment)
    putenv(const_cast<char*>(variable.c_str()));
  set(kKeeperVariable, std::to_string(keeper));
  set(kRunVariable, launch.task.status.run);
  set(kFolderVariable, launch.folder);
  set("MILLRACE_TASK_DEVICE", stage.kind == DeviceKind::kCuda ? "cuda:0" : stage.device_id.str());
  // Otherwise a task beside a CPU stage could take a GPU that another stage is using.
  set("CUDA_VISIBLE_DEVICES", stage.kind == DeviceKind::kCuda ? stage.device_id.str() : "");
  setenv("PYTHONUNBUFFERED", "1", 0);
  if (!mps) return;
  if (mps_pipes) set("CUDA_MPS_PIPE_DIRECTORY", *mps_pipes);
  set("CUDA_MPS_CLIENT_PRIORITY", "1");
  if (launch.device_limit_bytes > 0) {
    set("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", std::format("0={:.0f}M", launch.device_limit_bytes / (1 << 20)));
  }
}

void lower_priority(pid_t thread, const StageInfo& stage) {
  // SCHED_BATCH keeps its share of a core, but does not preempt the stage that has just woken it.
  const sched_param none{};
  sched_setscheduler(thread, stage.kind == DeviceKind::kCpu ? SCHED_IDLE : SCHED_BATCH, &none);
}

[[noreturn]] void become_command(const Launch& launch, const StageInfo& stage, pid_t keeper) {
  setpgid(0, 0);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != keeper) _exit(127);
  for (int number = 1; number < NSIG; ++number) std::signal(number, SIG_DFL);
  dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  dup2(open((launch.folder / "log").c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600), STDOUT_FILENO);
  dup2(STDOUT_FILENO, STDERR_FILENO);
  if (!launch.alone) {
    lower_priority(0, stage);
    write_system_file("/proc/self/oom_score_adj", "1000");
  }
  set_environment(launch, stage, keeper);
  const Command& command = launch.task.command;
  std::vector<char*> arguments;
  arguments.reserve(command.words.size() + 1);
  for (const std::string& word : command.words) arguments.push_back(const_cast<char*>(word.c_str()));
  arguments.push_back(nullptr);
  const bool entered = chdir(command.directory.c_str()) == 0;
  if (entered) execvp(arguments[0], arguments.data());
  std::fprintf(stderr, "cannot %s %s: %s\n", entered ? "run" : "enter",
               entered ? arguments[0] : command.directory.c_str(), std::strerror(errno));
  _exit(127);
}

}  // namespace

void yield_to_stage(const Launch& launch, const StageInfo& stage) {
  if (launch.alone || stage.kind != DeviceKind::kCpu) return;
  sched_setaffinity(0, sizeof stage.cores, &stage.cores);
  for (const pid_t process : descendants(getpid())) {
    for (const pid_t thread : threads_of(process)) {
      sched_setaffinity(thread, sizeof stage.cores, &stage.cores);
      lower_priority(thread, stage);
    }
  }
  // With autogrouping, each session gets an equal share of a core whatever its processes' policy, so
  // SCHED_IDLE alone would take half of the stage's. The kernel allows ten such changes a second.
  for (int tries = 0; tries < 100; ++tries) {
    if (write_system_file("/proc/self/autogroup", "19") || errno != EAGAIN) break;
    usleep(50'000);
  }
}

pid_t start_command(const Launch& launch, const StageInfo& stage) {
  const pid_t keeper = getpid();
  const pid_t child = fork();
  if (child < 0) throw Error("cannot start a process: {}", std::strerror(errno));
  if (child == 0) become_command(launch, stage, keeper);
  setpgid(child, child);
  return child;
}

}  // namespace millrace::harvest
