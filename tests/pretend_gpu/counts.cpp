#include "counts.h"

#include <ctime>
#include <format>
#include <fstream>
#include <utility>

#include "settings.h"

namespace pretend {
namespace {

double thread_seconds() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return static_cast<double>(now.tv_sec) + 1e-9 * static_cast<double>(now.tv_nsec);
}

thread_local int depth = 0;
thread_local double own_since_s = 0;
thread_local double own_s = 0;

}  // namespace

Counts& counts() {
  static Counts all;
  return all;
}

DeviceWork::DeviceWork() {
  if (depth++ == 0) own_s += thread_seconds() - own_since_s;
}

DeviceWork::~DeviceWork() {
  if (--depth == 0) own_since_s = thread_seconds();
}

void log_launch(const Launch& launch) {
  if (settings().log.empty()) return;
  Counts& all = counts();
  std::ofstream(settings().log, std::ios::app) << std::format(
      R"({{"how": "{}", "pairs": {}, "needed_pairs": {}, "widest": {}, "tokens": {}, "held_bytes": {}, )"
      R"("bytes_to_device": {}, "bytes_to_host": {}, "blocking_copies": {}, "allocations": {}, "builds": {}, )"
      R"("saved_bytes": {}, "host_s": {:.6f}}})"
      "\n",
      launch.how, launch.pairs, launch.needed_pairs, launch.widest, launch.tokens, launch.held_bytes,
      all.bytes_to_device.exchange(0), all.bytes_to_host.exchange(0), all.blocking_copies.exchange(0),
      all.allocations.exchange(0), all.builds.exchange(0), all.saved_bytes.exchange(0),
      std::exchange(own_s, 0));
}

}  // namespace pretend
