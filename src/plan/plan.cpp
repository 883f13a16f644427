#include "plan/plan.h"

#include <algorithm>

#include "base/error.h"
#include "plan/fit.h"
#include "plan/flow_graph.h"
#include "plan/methods.h"
#include "plan/score.h"
#include "plan/stages.h"

namespace millrace::plan {
namespace {

constexpr double kSearchShareOfTime = 0.95;  // The rest is for scoring what the search finds.

void require_valid(const Problem& problem) {
  const Workload& workload = problem.workload;
  if (problem.model.layers < 1 || problem.model.layers > kMaxLayers) {
    throw InputError("a model of {} layers cannot be planned; the limit is {}", problem.model.layers,
                     kMaxLayers);
  }
  if (!(workload.prompt_tokens >= 0 && workload.output_tokens > 0))
    throw InputError("requests need output tokens");
}

void explain_left_out(const Costs& costs, Plan& plan, const char* reason) {
  for (int i = 0; i < costs.machines(); ++i) {
    if (plan.nodes[i].layers.empty() && costs.max_layers(i) > 0) plan.nodes[i].left_out = reason;
  }
}

Layout without_idle_machines(const Costs& costs, Layout layout) {
  FlowGraph graph(costs, layout, true);
  graph.solve();
  for (int i = 0; i < costs.machines(); ++i) {
    if (graph.nodes[i].flow_tokens_per_s == 0) layout[i] = {};
  }
  return layout;
}

// Drops what the machines can no longer hold.
Layout still_possible(const Costs& costs, Layout layout) {
  for (int i = 0; i < std::ssize(layout); ++i) {
    const LayerRange range = layout[i].layers;
    if (range.empty() || range.begin < 0 || range.end > costs.layers() || costs.stage(i, range).capacity == 0)
      layout[i] = {};
  }
  return layout;
}

}  // namespace

const std::string& name_of(Objective objective) {
  return std::ranges::find(kObjectives, objective, [](const auto& entry) { return entry.second; })->first;
}

Layout Plan::layout() const {
  Layout layout;
  for (const Node& node : nodes) layout.push_back({node.layers, node.pipeline, node.group, node.share});
  return layout;
}

std::variant<std::vector<Plan>, NoFit> make_candidates(const Problem& problem, const Options& given) {
  require_valid(problem);
  if (!given.groups.empty()) {
    Options joint = given;
    joint.groups = {};
    joint.current.resize(problem.cluster.size());
    joint.current = leaders_only(std::move(joint.current), given.groups);
    auto outcome = make_candidates(with_groups(problem, given.groups), joint);
    if (auto* plans = std::get_if<std::vector<Plan>>(&outcome)) {
      for (Plan& plan : *plans) spread_over_members(problem, given.groups, plan);
    }
    return outcome;
  }
  if (auto shortage = find_shortage(problem)) return *shortage;
  const Costs costs(problem);
  Options options = given;
  options.time_limit_s *= kSearchShareOfTime;
  if (!options.current.empty()) options.current.resize(costs.machines());
  options.current = still_possible(costs, leaders_only(options.current, {}));

  const double bound = area_bound(costs);
  std::vector<Plan> plans;
  NoFit failure;
  const auto consider = [&](const Layout& layout) {
    Outcome outcome = score(costs, layout, options.objective, bound);
    if (auto* plan = std::get_if<Plan>(&outcome)) plans.push_back(std::move(*plan));
    if (auto* no_fit = std::get_if<NoFit>(&outcome)) failure = *no_fit;
  };
  if (options.method == Method::kMilp) {
    options.objective = Objective::kFlow;
    const MilpResult result = solve_milp(costs, options);
    consider(without_idle_machines(costs, result.layout));
    // The MILP takes every cut to be as wide as a usual one.
    const bool even = std::ranges::all_of(problem.model.cuts(), [&](int cut) {
      return problem.model.activation_bytes(cut) == problem.model.activation_bytes();
    });
    for (Plan& plan : plans) plan.optimal = plan.optimal || (result.proven && even);
    failure = {.message =
                   "the solver found no layout with any flow; try a longer time limit, less pruning or a "
                   "warm start"};
  } else if (options.method != Method::kAuto) {
    consider(baseline_layout(costs, options));
    for (Plan& plan : plans) explain_left_out(costs, plan, "this method has no place for it");
    failure = {.short_layers = failure.short_layers,
               .message = "this method cannot place the model: " + failure.message};
  } else {
    if (options.objective != Objective::kFlow || options.one_pipeline) {
      for (const Layout& layout : search_pipelines(costs, options)) consider(layout);
    }
    // The search for flow also copes with few links and with machines whose costs are unknown.
    if (plans.empty()) {
      options.objective = Objective::kFlow;
      consider(without_idle_machines(costs, search_flow(costs, options)));
    }
    failure = {.message =
                   "no layout was found whose links lead from the coordinator through every layer and back"};
  }
  if (plans.empty()) return failure;
  for (Plan& plan : plans) {
    if (options.one_pipeline) explain_left_out(costs, plan, "the pipeline has no layer left for it");
    for (int i = 0; i < costs.machines(); ++i) {
      const LayerRange before = options.current.empty() ? LayerRange{} : options.current[i].layers;
      plan.moved_bytes += bytes_to_load(problem.model, before, plan.nodes[i].layers);
    }
  }
  return plans;
}

Outcome make_plan(const Problem& problem, const Options& options) {
  auto candidates = make_candidates(problem, options);
  if (const auto* no_fit = std::get_if<NoFit>(&candidates)) return *no_fit;
  return std::move(std::get<std::vector<Plan>>(candidates).front());
}

Outcome score_layout(const Problem& problem, const Layout& layout, Objective objective) {
  require_valid(problem);
  MILLRACE_CHECK(std::ssize(layout) == problem.cluster.size());
  if (const Groups groups = groups_in(layout); !groups.empty()) {
    if (std::string objection = objection_to(problem, groups); !objection.empty())
      return NoFit{.message = std::move(objection)};
    Outcome outcome = score_layout(with_groups(problem, groups), leaders_only(layout, groups), objective);
    if (auto* plan = std::get_if<Plan>(&outcome)) spread_over_members(problem, groups, *plan);
    return outcome;
  }
  const Costs costs(problem);
  Outcome outcome = score(costs, layout, objective, area_bound(costs));
  if (auto* plan = std::get_if<Plan>(&outcome)) explain_left_out(costs, *plan, "the layout does not use it");
  return outcome;
}

}  // namespace millrace::plan
