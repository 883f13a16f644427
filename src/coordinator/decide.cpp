#include "coordinator/decide.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/text.h"

namespace millrace::coordinator {
namespace {

constexpr double kSearchS = 0.5;
constexpr double kLeastGain = 0.1;  // Less than this could be an error of measurement.
constexpr double kPaybackS = 600;
constexpr double kCutoverS = 5;  // Loading, and recomputing the sequences that lose their route.

double rate(const plan::Plan& plan, plan::Objective objective) {
  if (!plan.predicted) return plan.flow_tokens_per_s;
  return objective == plan::Objective::kLatency ? plan.predicted->single_stream_tokens_per_s
                                                : plan.predicted->decode_tokens_per_s;
}

bool pays(const Question& question, const plan::Plan& current, const plan::Plan& proposed) {
  const cluster::Cluster& cluster = question.survey.problem.cluster;
  double transfer_s = 0;
  bool disturbs = false;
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
  const double gain = rate(proposed, question.objective) / rate(current, question.objective) - 1;
  // Putting idle machines to work interrupts nothing, and adds spare routes.
  if (!disturbs) return gain >= 0;
  // The old plan serves on during the transfer, which only shortens the time left to gain in.
  return gain > kLeastGain && gain * std::max(kPaybackS - transfer_s, kPaybackS / 10) > kCutoverS;
}

}  // namespace

ForcedLayout read_forced_layout(const fs::path& path, const model::Shape& shape) {
  // The workers are not known yet, so the file is read against a cluster of the very names that it uses.
  std::vector<cluster::Machine> machines;
  if (lower(path.extension().string()) == ".ini") {
    for (int index = 0; index < cluster::kMaxMachines; ++index)
      machines.push_back({.name = std::to_string(index)});
  } else if (const Json json = parse_json(read_text(path), path.string()); json.contains("nodes")) {
    for (const Json& node : json["nodes"]) {
      if (node.contains("name") && node["name"].is_string()) machines.push_back({.name = node["name"]});
    }
  }
  const plan::Problem problem{.cluster = cluster::Cluster(machines),
                              .model = cluster::footprint_of(shape, model::KvType::kAuto, 1)};
  const plan::Layout layout = plan::read_layout(path, problem);
  ForcedLayout forced;
  for (std::size_t index = 0; index < layout.size(); ++index) {
    if (!layout[index].layers.empty()) forced[lower(trim(machines[index].name))] = layout[index];
  }
  return forced;
}

bool have_drifted(const Conditions& before, const Conditions& now) {
  // One worker that slows and another that speeds up, each by this much, make up the least gain.
  const auto differ = [](double a, double b) { return std::abs(a - b) > kLeastGain / 2 * a; };
  return differ(before.workload.prompt_tokens, now.workload.prompt_tokens) ||
         differ(before.workload.output_tokens, now.workload.output_tokens) ||
         std::ranges::any_of(now.speeds, [&](const auto& entry) {
           return !before.speeds.contains(entry.first) || differ(before.speeds.at(entry.first), entry.second);
         });
}

plan::Outcome decide(const Question& question) {
  const plan::Problem& problem = question.survey.problem;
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

  plan::Outcome current = score_remains(problem, question.survey.held);
  plan::Outcome proposed = plan::make_plan(problem, {.objective = question.objective,
                                                     .time_limit_s = kSearchS,
                                                     .current = question.survey.held,
                                                     .one_pipeline = question.one_pipeline});
  if (!std::holds_alternative<plan::Plan>(current)) return proposed;
  if (!std::holds_alternative<plan::Plan>(proposed)) return current;
  return pays(question, std::get<plan::Plan>(current), std::get<plan::Plan>(proposed)) ? proposed : current;
}

}  // namespace millrace::coordinator
