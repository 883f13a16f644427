#include "llama/runtime.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <llama.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <mutex>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"

namespace millrace::llama {
namespace {

constexpr unsigned kPatienceS = 60;

thread_local std::string logged_error;
int last_words = -1;  // In the child of require_survival(), a pipe to its parent.

void forward_log(ggml_log_level level, const char* text, void* /*user*/) {
  if (level == GGML_LOG_LEVEL_ERROR && logged_error.empty()) logged_error = trim(text);
  if (level >= GGML_LOG_LEVEL_WARN && level != GGML_LOG_LEVEL_CONT && last_words < 0)
    log::debug("llama.cpp: {}", trim(text));
}

void report_abort(const char* message) {
  std::string_view cause = message;  // "/a/long/path/file.cpp:12: what"
  cause.remove_prefix(cause.substr(0, cause.find(':')).rfind('/') + 1);
  if (last_words >= 0) _exit(write(last_words, cause.data(), cause.size()) < 0 ? 2 : 1);
  log::error("llama.cpp gave up: {}{}{}", logged_error, logged_error.empty() ? "" : "; ", cause);
}

std::filesystem::path library_folder() {
  Dl_info info{};
  // The version string lies in ggml's library, so its address finds that file.
  dladdr(ggml_version(), &info);
  return std::filesystem::absolute(info.dli_fname).parent_path();
}

}  // namespace

std::string_view version() { return llama_version(); }

void start() {
  static std::once_flag once;
  std::call_once(once, [] {
    llama_log_set(forward_log, nullptr);
    ggml_set_abort_callback(report_abort);
    // ggml's own search would try the current folder too.
    ggml_backend_load_all_from_path(library_folder().c_str());
    if (ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU) == nullptr)
      throw Error("{} has no libggml-cpu that this processor can run", library_folder().string());
    llama_backend_init();
  });
}

const std::vector<std::string>& start_gpus() {
  start();
  static const std::vector<std::string> failures = [] {
    std::vector<std::string> found;
    std::error_code no_folder;
    for (const auto& library : std::filesystem::directory_iterator(library_folder() / "gpu", no_folder)) {
      if (library.path().extension() != ".so") continue;
      take_logged_error();
      ggml_backend_reg_t back_end = ggml_backend_load(library.path().c_str());
      if (back_end != nullptr && ggml_backend_reg_dev_count(back_end) > 0) continue;
      const std::string cause = take_logged_error();
      found.push_back(std::format("{} offers no GPU: {}", library.path().filename().string(),
                                  cause.empty() ? "its driver shows none" : cause));
    }
    return found;
  }();
  return failures;
}

std::string take_logged_error() { return std::exchange(logged_error, {}); }

void require_survival(const std::string& file, const std::function<void()>& work) {
  start();
  int ends[2];
  if (pipe(ends) != 0) throw Error("cannot examine {}: {}", file, std::strerror(errno));
  const pid_t child = fork();
  if (child == 0) {
    last_words = ends[1];
    const rlimit no_core{};
    setrlimit(RLIMIT_CORE, &no_core);
    dup2(open("/dev/null", O_WRONLY), STDERR_FILENO);
    alarm(kPatienceS);
    try {
      work();
    } catch (...) {
      _exit(0);
    }
    _exit(0);
  }
  const int failure = errno;
  close(ends[1]);
  std::string cause(400, '\0');
  int status = 0;
  while (child > 0 && waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
  fcntl(ends[0], F_SETFL, O_NONBLOCK);
  cause.resize(std::max<ssize_t>(0, read(ends[0], cause.data(), cause.size())));
  close(ends[0]);
  if (child < 0) throw Error("cannot examine {}: {}", file, std::strerror(failure));
  if (WIFSIGNALED(status))
    cause = WTERMSIG(status) == SIGALRM ? "it hangs"
                                        : std::format("it crashes ({})", strsignal(WTERMSIG(status)));
  if (status != 0) throw InputError("{}: llama.cpp cannot load this model: {}", file, printable(cause));
}

}  // namespace millrace::llama
