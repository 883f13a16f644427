#include "wire/local_workers.h"

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#ifdef __linux__
#include <sys/prctl.h>
#endif

#include <csignal>
#include <cstring>

#include "base/error.h"
#include "base/log.h"
#include "base/system.h"

extern char** environ;

namespace millrace::wire {
namespace {

constexpr double kRestartDelayS = 1;

std::vector<char*> pointers(std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1);
  for (std::size_t i = 0; i < words.size(); ++i) pointers[i] = words[i].data();
  return pointers;
}

std::vector<std::string> command_for(std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(), sibling_program("millrace-worker"));
  return arguments;
}

}  // namespace

bool run_worker(std::vector<std::string> arguments) {
  std::vector<std::string> command = command_for(std::move(arguments));
  pid_t pid = 0;
  int status = -1;
  if (posix_spawn(&pid, command[0].c_str(), nullptr, nullptr, pointers(command).data(), environ) != 0)
    return false;
  while (waitpid(pid, &status, 0) < 0 && errno == EINTR) {
  }
  return status == 0;
}

LocalWorkers::LocalWorkers(Loop& loop, const std::vector<std::vector<std::string>>& arguments,
                           const std::string& token, std::function<void(int)> on_done)
    : environment_{"MILLRACE_TOKEN=" + token}, restart_(loop), on_done_(std::move(on_done)) {
  for (char** variable = environ; *variable != nullptr; ++variable) {
    const std::string_view text = *variable;
    if (!text.starts_with("MILLRACE_TOKEN=") && !text.starts_with("MILLRACE_API_KEY="))
      environment_.emplace_back(text);
  }
  loop.on_signals({SIGCHLD}, [this](int) { reap(); });
  for (const std::vector<std::string>& own : arguments) add(own);
}

void LocalWorkers::add(std::vector<std::string> arguments) { start(command_for(std::move(arguments))); }

void LocalWorkers::remove(std::vector<std::string> arguments) {
  const std::vector<std::string> unwanted = command_for(std::move(arguments));
  std::erase(crashed_, unwanted);
  for (auto& [pid, command] : running_) {
    if (command != unwanted) continue;
    command.clear();
    kill(pid, SIGTERM);
  }
}

LocalWorkers::~LocalWorkers() {
  for (const auto& [pid, command] : running_) kill(pid, SIGKILL);
  for (const auto& [pid, command] : running_) waitpid(pid, nullptr, 0);
}

void LocalWorkers::stop(int signal) {
  stopping_ = true;
  crashed_.clear();
  for (const auto& [pid, command] : running_) kill(pid, signal);
  reap();
}

void LocalWorkers::start(std::vector<std::string> command) {
  const std::vector<char*> arguments = pointers(command);
  const std::vector<char*> variables = pointers(environment_);
  const pid_t parent = getpid();
  const pid_t pid = fork();
  if (pid < 0) throw Error("cannot start a worker: {}", std::strerror(errno));
  if (pid == 0) {
    // Without its own process group, the worker would get a terminal's Ctrl-C twice: directly, and from
    // stop().
    setpgid(0, 0);
#ifdef __linux__
    prctl(PR_SET_PDEATHSIG, SIGKILL);
#endif
    if (getppid() == parent) execve(arguments[0], arguments.data(), variables.data());
    _exit(1);
  }
  running_[pid] = std::move(command);
}

void LocalWorkers::reap() {
  std::erase_if(running_, [&](const auto& worker) {
    int status = 0;
    if (waitpid(worker.first, &status, WNOHANG) <= 0) return false;
    // Only a worker that a signal killed is started again. A worker that exited was told to, or has said why
    // it cannot work.
    if (WIFEXITED(status)) least_status_ = std::min(least_status_, WEXITSTATUS(status));
    if (WIFSIGNALED(status) && !stopping_ && !worker.second.empty()) {
      log::warning("a local worker died ({}); starting it again", strsignal(WTERMSIG(status)));
      crashed_.push_back(worker.second);
    }
    return true;
  });
  if (running_.empty() && crashed_.empty() && on_done_) return on_done_(least_status_);
  restart_.after(kRestartDelayS, [this] {
    for (auto& command : std::exchange(crashed_, {})) start(std::move(command));
  });
}

}  // namespace millrace::wire
