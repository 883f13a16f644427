#include "sim/simulate.h"

#include <array>

#include "base/error.h"
#include "base/text.h"
#include "sim/driver.h"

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
  if (!options.replay.conversations.empty() && options.policy != Policy::kMillrace)
    throw InputError("conversations can be simulated only under the millrace policy");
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
  const auto driver = options.policy == Policy::kMillrace ? simulate_millrace : simulate_helix;
  return driver(plan::with_groups(problem, plan::groups_in(plan.layout())), plan::leaders_only(plan),
                options);
}

OneStream simulate_one_stream(const plan::Problem& problem, const plan::Plan& plan, Options options) {
  constexpr int kRequests = 20;
  options.requests_per_s = options.warmup_s = 0;
  options.arrivals.clear();
  options.replay = {};
  options.concurrency = 1;
  options.max_requests = kRequests;
  options.duration_s = kMaxSeconds;
  options.keep_runs = false;
  options.progress = {};
  const Result result = simulate(problem, plan, options);
  return {result.token_gap_s.mean > 0 ? 1 / result.token_gap_s.mean : 0, result.ttft_s.mean};
}

}  // namespace millrace::sim
