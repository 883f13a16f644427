#include "wire/executor.h"

#include "base/system.h"
#include "wire/secret.h"

namespace millrace::wire {

double ThreadExecutor::now_s() const { return monotonic_seconds(); }

std::uint64_t ThreadExecutor::random_id() { return wire::random_id(); }

void ThreadExecutor::offload(int lane, std::function<Task()> work) {
  lanes_[lane].post([this, work = std::move(work)] { loop_.post(work()); });
}

}  // namespace millrace::wire
