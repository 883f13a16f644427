#include "tune/context.h"

#include <bit>
#include <cmath>

namespace millrace::tune {
namespace {

constexpr double kAgentsContextTokens = 131072;  // Coding agents fill a context this long.
constexpr double kLeastGain = 1.1;

// What a context is worth, as a factor on the speed.
double worth_of(int tokens) {
  const double ratio = tokens / kAgentsContextTokens;
  return ratio <= 1 ? std::sqrt(ratio) : std::pow(kLeastGain, std::log2(ratio));
}

// The speed of a first, unsearched plan, which takes milliseconds. It is 0 if the costs are not known.
double quick_speed(const plan::Problem& problem, plan::Objective objective) {
  const bool wants_latency = objective == plan::Objective::kLatency;
  const plan::Outcome outcome = plan::make_plan(
      problem, {.objective = wants_latency ? objective : plan::Objective::kThroughput, .time_limit_s = 0});
  const auto* plan = std::get_if<plan::Plan>(&outcome);
  if (plan == nullptr || !plan->predicted) return 0;
  const double one_stream = plan->predicted->single_stream_tokens_per_s;
  const double many_streams = plan->predicted->decode_tokens_per_s;
  if (objective == plan::Objective::kBalanced) return std::sqrt(one_stream * many_streams);
  return wants_latency ? one_stream : many_streams;
}

}  // namespace

std::vector<int> contexts_down_from(int longest, int least) {
  std::vector<int> contexts{longest};
  while (contexts.back() > least) {
    const int power = static_cast<int>(std::bit_floor(static_cast<unsigned>(contexts.back() - 1)));
    const int halfway = power + power / 2;
    contexts.push_back(contexts.back() > halfway ? halfway : power);
  }
  return contexts;
}

int choose_context(const std::vector<int>& contexts, plan::Objective objective,
                   const std::function<plan::Problem(int)>& problem_with) {
  if (contexts.size() == 1) return contexts.front();
  const double best_speed = quick_speed(problem_with(contexts.back()), objective);
  int chosen = contexts.front();
  double chosen_value = 0;
  for (const int tokens : contexts) {
    // No shorter context can win once even the best speed would not make up for it.
    if (best_speed * worth_of(tokens) <= chosen_value) break;
    const double value = quick_speed(problem_with(tokens), objective) * worth_of(tokens);
    if (value <= chosen_value) continue;
    chosen = tokens;
    chosen_value = value;
  }
  return chosen;
}

}  // namespace millrace::tune
