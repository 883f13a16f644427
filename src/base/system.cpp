#include "base/system.h"

#include <pwd.h>
#include <sched.h>
#include <unistd.h>

#ifdef __APPLE__
#include <mach-o/dyld.h>
#endif
#ifdef __GLIBC__
#include <malloc.h>
#endif

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <fstream>
#include <set>
#include <thread>

#include "base/error.h"
#include "base/system_files.h"

namespace millrace {
namespace {

std::filesystem::path own_path() {
#ifdef __APPLE__
  char path[4096];
  std::uint32_t size = sizeof path;
  _NSGetExecutablePath(path, &size);
  return std::filesystem::canonical(path);
#else
  return std::filesystem::read_symlink("/proc/self/exe");
#endif
}

}  // namespace

std::string_view version() { return MILLRACE_VERSION; }

std::optional<std::string> environment(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

std::filesystem::path home_directory() {
  if (const auto home = environment("HOME")) return *home;
  if (const passwd* user = getpwuid(getuid())) return user->pw_dir;
  throw Error("this user has no home folder; set MILLRACE_HOME");
}

std::string host_name() {
  char name[256] = {};
  return gethostname(name, sizeof name - 1) == 0 ? name : "unknown";
}

int usable_cores() {
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) {
    std::set<std::string> cores;
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
      if (!CPU_ISSET(cpu, &allowed)) continue;
      std::string siblings = std::to_string(cpu);
      std::ifstream(std::format("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu)) >>
          siblings;
      cores.insert(siblings);
    }
    const int count = static_cast<int>(cores.size());
    return std::clamp(static_cast<int>(ControlGroups().cpu_quota().value_or(count)), 1, count);
  }
#endif
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

void release_freed_memory() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

double monotonic_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

std::filesystem::path sibling_program(std::string_view name) {
  std::filesystem::path path = own_path().parent_path() / name;
  if (!std::filesystem::exists(path))
    throw Error("{} is missing; the installation is incomplete", path.string());
  return path;
}

}  // namespace millrace
