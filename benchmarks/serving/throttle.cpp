// Usage: throttle FACTOR COMMAND...
// A slower machine: becomes COMMAND, which a child then lets run for one part in FACTOR of the time. The
// turns are far shorter than a batch, so every batch takes FACTOR times as long.
#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "punctual.h"

namespace {

using Clock = std::chrono::steady_clock;

constexpr auto kTurn = std::chrono::milliseconds(1);
constexpr auto kLongestTurn = std::chrono::milliseconds(20);

[[noreturn]] void hold_back(pid_t process, double factor) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  be_punctual();
  while (getppid() == process) {
    const Clock::time_point start = Clock::now();
    kill(process, SIGCONT);
    std::this_thread::sleep_for(kTurn);
    kill(process, SIGSTOP);
    // A turn is longer than asked if this process had to wait for the core.
    std::this_thread::sleep_for((factor - 1) * std::min<Clock::duration>(Clock::now() - start, kLongestTurn));
  }
  std::_Exit(0);
}

}  // namespace

int main(int argc, char** argv) {
  const double factor = argc > 2 ? std::strtod(argv[1], nullptr) : 0;
  if (!(factor > 1 && factor <= 20)) {
    std::fputs("usage: throttle FACTOR COMMAND..., with FACTOR over 1 and at most 20\n", stderr);
    return 2;
  }
  const pid_t self = getpid();
  const pid_t child = fork();
  if (child == 0) hold_back(self, factor);
  if (child > 0) execvp(argv[2], argv + 2);
  std::perror(argv[2]);
  return 1;
}
