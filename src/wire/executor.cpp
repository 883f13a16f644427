#include "wire/executor.h"

#include "base/system.h"
#include "wire/secret.h"

namespace millrace::wire {

double ThreadExecutor::now_s() const { return monotonic_seconds(); }

std::uint64_t ThreadExecutor::random_id() { return wire::random_id(); }

void ThreadExecutor::offload(int lane, std::function<Task()> work) {
  lanes_[lane].post([this, work = std::move(work)] { loop_.post(work()); });
  // Planning and loading take tens of megabytes for a moment, and each thread's heap would keep its own peak.
  constexpr double kReleaseIntervalS = 5;
  if (now_s() < released_s_ + kReleaseIntervalS) return;
  released_s_ = now_s();
  lanes_[lane].post(release_freed_memory);
}

}  // namespace millrace::wire
