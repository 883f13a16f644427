#include "base/system.h"

#include <pwd.h>
#include <unistd.h>

#ifdef __APPLE__
#include <mach-o/dyld.h>
#endif

#include <chrono>
#include <cstdlib>

#include "base/error.h"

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
