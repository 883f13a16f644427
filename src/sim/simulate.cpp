#include "sim/simulate.h"

#include <array>

#include "base/error.h"
#include "base/text.h"
#include "sim/drivers.h"

namespace millrace::sim {
namespace {

constexpr std::array<std::string_view, 5> kPolicyNames = {"millrace", "helix", "swarm", "random",
                                                          "shortest-queue"};
constexpr double kMaxSeconds = 1e7;

void check(const Options& options) {
  if (!(options.duration_s > 0 && options.warmup_s >= 0 &&
        options.warmup_s + options.duration_s <= kMaxSeconds)) {
    throw InputError("the duration must be above 0, and with the warm-up at most {} s", kMaxSeconds);
  }
  if (options.concurrency < 0 || options.concurrency > kMaxOpenRequests ||
      !(options.requests_per_s >= 0 && options.requests_per_s <= kMaxOpenRequests)) {
    throw InputError("the concurrency and the rate must be from 0 to {}", kMaxOpenRequests);
  }
  if (options.concurrency > 0 && (options.requests_per_s > 0 || !options.arrivals.empty())) {
    throw InputError("a load has a concurrency or a rate of arrivals, not both");
  }
  if (!(options.scheduler.kv_fill > 0 && options.scheduler.kv_fill <= 1)) {
    throw InputError("the share of KV to fill must be above 0 and at most 1");
  }
}

}  // namespace

Policy parse_policy(std::string_view name) {
  for (std::size_t i = 0; i < kPolicyNames.size(); ++i) {
    if (lower(name) == kPolicyNames[i]) return static_cast<Policy>(i);
  }
  throw InputError("there is no policy '{}'; the policies are {}", printable(name),
                   join({kPolicyNames.begin(), kPolicyNames.end()}, ", "));
}

std::string_view policy_name(Policy policy) { return kPolicyNames[static_cast<std::size_t>(policy)]; }

Result simulate(const plan::Problem& problem, const plan::Plan& plan, const Options& options) {
  check(options);
  return options.policy == Policy::kMillrace ? simulate_millrace(problem, plan, options)
                                             : simulate_helix(problem, plan, options);
}

}  // namespace millrace::sim
