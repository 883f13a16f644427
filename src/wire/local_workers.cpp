#include "wire/local_workers.h"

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

}  // namespace

LocalWorkers::LocalWorkers(Loop& loop, const std::vector<std::vector<std::string>>& arguments,
                           const std::string& token, std::function<void(int)> on_done)
    : environment_{"MILLRACE_TOKEN=" + token}, restart_(loop), on_done_(std::move(on_done)) {
  for (char** variable = environ; *variable != nullptr; ++variable) {
    const std::string_view text = *variable;
    if (!text.starts_with("MILLRACE_TOKEN=") && !text.starts_with("MILLRACE_API_KEY="))
      environment_.emplace_back(text);
  }
  loop.on_signals({SIGCHLD}, [this](int) { reap(); });
  for (std::vector<std::string> command : arguments) {
    command.insert(command.begin(), sibling_program("millrace-worker"));
    start(std::move(command));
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
    setpgid(0, 0);  // Or a terminal's Ctrl-C would reach it twice.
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
    // One that exited has been told to, or has said why it cannot work.
    if (WIFEXITED(status)) least_status_ = std::min(least_status_, WEXITSTATUS(status));
    if (WIFSIGNALED(status) && !stopping_) {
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
