#include "coordinator/decide.h"

#include <cmath>

#include "base/text.h"

namespace millrace::coordinator {
namespace {

constexpr double kPlanningS = 2;
constexpr double kLeastGain = 0.1;  // A smaller gain in speed could be an error of measurement.
constexpr double kPaybackS = 600;
// The time that a change of plan costs: loading stages, and recomputing the sequences that lose their route.
constexpr double kCutoverS = 5;

double gain_of(const plan::Plan& current, const plan::Plan& proposed, plan::Objective objective) {
  if (!current.predicted || !proposed.predicted)
    return proposed.flow_tokens_per_s / current.flow_tokens_per_s - 1;
  const double many = proposed.predicted->decode_tokens_per_s / current.predicted->decode_tokens_per_s;
  const double one =
      proposed.predicted->single_stream_tokens_per_s / current.predicted->single_stream_tokens_per_s;
  if (objective == plan::Objective::kLatency) return one - 1;
  if (objective == plan::Objective::kThroughput || many * tune::kNearBestThroughput > 1 + kLeastGain)
    return many - 1;
  // Neither plan has a clear lead in throughput, so one stream's speed decides, unless that is nearly equal.
  return (std::abs(one - 1) > kLeastGain / 2 ? one : many) - 1;
}

bool pays(const Question& question, const plan::Plan& current, const plan::Plan& proposed) {
  const cluster::Cluster& cluster = question.view.problem.cluster;
  double transfer_s = 0;
  bool disturbs = plan::groups_in(current.layout()) != plan::groups_in(proposed.layout());
  for (int machine = 0; machine < cluster.size(); ++machine) {
    const LayerRange before = current.nodes[machine].layers;
    const plan::Node& after = proposed.nodes[machine];
    disturbs |= !before.empty() && before != after.layers;
    if (after.layers.empty()) continue;
    const int kept =
        std::max(0, std::min(before.end, after.layers.end) - std::max(before.begin, after.layers.begin));
    const double bytes =
        static_cast<double>(after.weight_bytes) * (after.layers.size() - kept) / after.layers.size();
    transfer_s += bytes / std::max(1.0, cluster.link(cluster::kCoordinator, machine).bytes_per_s);
  }
  const double gain = gain_of(current, proposed, question.objective);
  // Putting idle machines to work interrupts nothing, and adds spare routes.
  if (!disturbs) return gain >= 0;
  // The gain over kPaybackS must outweigh the cutover. The old plan keeps serving while weights are
  // transferred, so the transfer only shortens the time in which the new plan gains.
  return gain > kLeastGain && gain * std::max(kPaybackS - transfer_s, kPaybackS / 10) > kCutoverS;
}

}  // namespace

bool have_drifted(const Conditions& before, const Conditions& now) {
  // The threshold is half of kLeastGain, because one worker may slow by that much while another speeds up.
  const auto differ = [](double a, double b) { return std::abs(a - b) > kLeastGain / 2 * a; };
  return differ(before.workload.prompt_tokens, now.workload.prompt_tokens) ||
         differ(before.workload.output_tokens, now.workload.output_tokens) ||
         std::ranges::any_of(now.speeds, [&](const auto& entry) {
           return !before.speeds.contains(entry.first) || differ(before.speeds.at(entry.first), entry.second);
         });
}

plan::Outcome decide(const Question& question) {
  const plan::Problem& problem = question.view.problem;
  if (problem.cluster.size() == 0) return plan::NoFit{.message = "no worker is left"};
  if (!question.forced.empty()) {
    plan::Layout layout;
    for (const cluster::Machine& machine : problem.cluster.machines()) {
      const auto placement = question.forced.find(lower(machine.name));
      layout.push_back(placement == question.forced.end() ? plan::Placement{} : placement->second);
    }
    plan::Outcome outcome = score_remains(problem, layout);
    if (std::holds_alternative<plan::Plan>(outcome) || !question.has_served) return outcome;
  }

  plan::Outcome current = score_remains(problem, question.view.held);
  const bool is_routed = std::holds_alternative<plan::Plan>(current);
  // Plans are not simulated when a lost route must be replaced quickly, or when there is only one worker.
  const bool simulates = problem.cluster.size() > 1 && (is_routed || !question.has_served);
  plan::Outcome proposed = tune::best_plan(problem, {.search = {.objective = question.objective,
                                                                .time_limit_s = kPlanningS,
                                                                .current = question.view.held,
                                                                .one_pipeline = question.one_pipeline},
                                                     .group_size = question.group_size,
                                                     .simulates = simulates});
  if (!is_routed) return proposed;
  if (!std::holds_alternative<plan::Plan>(proposed)) return current;
  const plan::Layout layout = std::get<plan::Plan>(proposed).layout();
  const bool lacks_forced_groups =
      question.group_size > tune::kNoGroups &&
      plan::groups_in(layout).size() > plan::groups_in(question.view.held).size();
  // The proposed plan may have simulated figures, so it is scored again in the same way as the current plan.
  const plan::Outcome estimated = score_remains(problem, layout);
  const auto* plan = std::get_if<plan::Plan>(&estimated);
  return plan != nullptr && (lacks_forced_groups || pays(question, std::get<plan::Plan>(current), *plan))
             ? proposed
             : current;
}

}  // namespace millrace::coordinator
