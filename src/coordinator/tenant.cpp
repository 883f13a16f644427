#include "coordinator/tenant.h"

#include <climits>

#include "base/text.h"
#include "base/units.h"
#include "coordinator/profiles.h"
#include "plan/division.h"
#include "plan/fit.h"

namespace millrace::coordinator {
namespace {

using Verdict = ModelTarget::Verdict;

// Requests wait this long for a machine that has fallen silent, before the others give up their KV to replace
// it.
constexpr double kReplaceAfterS = 10;
constexpr std::int64_t kMostKvBlocks = 1 << 20;

std::uint64_t part_of(std::uint64_t bytes, double part) {
  return static_cast<std::uint64_t>(static_cast<double>(bytes) * part);
}

StageSpec stage_for(const ClusterView& view, const plan::Plan& plan, const std::vector<int>& machines) {
  const plan::Node& node = plan.nodes[machines.front()];
  const cluster::Footprint& model = view.problem.model;
  StageSpec stage{.layers = node.layers,
                  .pipeline = node.pipeline,
                  .context_tokens = view.problem.context_tokens,
                  .kv_blocks = static_cast<int>(std::min(node.kv_blocks, kMostKvBlocks)),
                  .sequences = std::min(node.sequences, kMaxStageSequences),
                  .host_expert_layers = node.host_expert_layers,
                  .expert_cache_bytes = node.expert_cache_bytes};
  GroupShare share;
  for (const int machine : machines) {
    if (machines.size() > 1) share.weights.push_back(plan.nodes[machine].share);
  }
  for (const int machine : machines) {
    const cluster::Machine& holder = view.problem.cluster.machine(machine);
    const cluster::MemberPart part = model.sharing.part_of(share);
    Member member{
        .worker = view.workers[machine],
        .share = plan.nodes[machine].share,
        .weight_bytes = part_of(model.weight_bytes(node.layers), part.weights),
        .cache_bytes = part_of(model.cache_bytes(node.layers, stage.kv_blocks, stage.sequences), part.kv),
        .host_bytes = std::min(node.host_bytes, holder.host.memory_bytes),
        .budget_bytes = holder.memory_bytes};
    const std::uint64_t bytes =
        member.weight_bytes + part_of(member.cache_bytes, holder.cache_factor) + node.added_bytes;
    // The charge is capped, because a timed worker's profile can set a KV size that exceeds the worker's
    // memory.
    member.device_bytes = std::min(bytes - node.host_bytes, holder.memory_bytes);
    stage.members.push_back(member);
    ++share.member;
  }
  return stage;
}

bool can_stand_for(const Stage& held, const StageSpec& wanted) {
  const auto part = [](const Member& member) { return std::pair(member.worker, member.share); };
  return held.layers == wanted.layers && held.context_tokens >= wanted.context_tokens &&
         std::ranges::equal(held.members, wanted.members, {}, part, part);
}

}  // namespace

Tenant::Tenant(const Situation& situation, const Searches& searches, ModelId model)
    : id(model),
      spec(situation.models.at(model).spec.get()),
      demand(&situation.models.at(model).demand),
      target(situation.previous.models.at(model)),
      situation_(&situation),
      searches_(&searches) {
  const Cluster& cluster = situation.cluster;
  const bool is_whole = is_intact(target, cluster);
  const auto is_away = [&](const StageSpec& stage) { return cluster.is_away(stage); };
  is_in_place_ = is_whole && std::ranges::none_of(target.stages, is_away);
  if (is_in_place_ || spec->whole) return;

  const bool is_pressed =
      demand->urgency != Demand::Urgency::kIdle && demand->longest_request_tokens >= demand->usable_context;
  std::vector<StageSpec> serving;
  for (const Stage* stage : cluster.live_stages_of(id)) {
    if (stage->state == StageState::kServing) serving.push_back(*stage);
    for (const Member& member : stage->members) {
      const Worker& worker = cluster.workers.at(member.worker);
      awaits_machine |=
          worker.is_absent() && (!is_pressed || cluster.now_s < worker.state_since_s + kReplaceAfterS);
    }
  }
  if (awaits_machine && !is_whole) target = {Verdict::kPlaced, {}, serving};
}

// A context that is shorter than the announced one is a stopgap. While an absent machine may yet return with
// its KV, such a context is allowed only if a waiting request fits in it.
std::vector<int> Tenant::allowed_contexts() const {
  const Cluster& cluster = situation_->cluster;
  const int announced = demand->announced_context;
  const bool may_grow = announced == 0 || (situation_->review.growing.contains(id) && spec->forced.empty());
  const bool has_absent_stage = std::ranges::any_of(
      cluster.live_stages_of(id), [&](const Stage* stage) { return cluster.is_away(*stage); });
  std::vector<int> contexts = spec->contexts;
  if (announced == 0 && !spec->options.context_is_flexible) contexts.resize(1);
  std::erase_if(contexts, [&](int tokens) {
    return (tokens > std::max(announced, target.context_tokens()) && !may_grow) ||
           (tokens < announced && has_absent_stage && tokens <= demand->shortest_request_tokens);
  });
  return contexts;
}

std::vector<WorkerId> Tenant::candidates(int most_failures) const {
  const Cluster& cluster = situation_->cluster;
  std::set<WorkerId> holders;
  for (const Stage* stage : cluster.live_stages_of(id)) {
    for (const Member& member : stage->members) {
      if (stage->state == StageState::kServing) holders.insert(member.worker);
    }
  }
  std::vector<WorkerId> found;
  for (const auto& [worker_id, worker] : cluster.workers) {
    if (worker.state != WorkerState::kActive || !cluster.is_measured(worker, id)) continue;
    const ModelRecord& record = worker.models.at(id);
    const bool is_on_probation = cluster.now_s < std::max(worker.avoided_until_s, record.avoided_until_s);
    if (!is_on_probation || record.failures <= most_failures || holders.contains(worker_id))
      found.push_back(worker_id);
  }
  return found;
}

// Workers on probation are taken if the announced context needs them, and those that keep failing to load
// only if nothing would fit without them.
bool Tenant::survey(const Budget& all) {
  constexpr int kNoneOnProbation = -1;
  constexpr int kFewFailures = 2;
  const std::vector<int> contexts = allowed_contexts();
  const int announced = demand->announced_context;
  for (const int most_failures : {kNoneOnProbation, kFewFailures, INT_MAX}) {
    workers = candidates(most_failures);
    const auto longest = std::ranges::find_if(contexts, [&](int tokens) { return fits({all}, tokens); });
    if (longest == contexts.end() || (most_failures == kNoneOnProbation && *longest < announced)) continue;
    best_context = *longest;
    const int promised = announced == 0 && is_in_place_ ? target.context_tokens() : announced;
    required_context = promised > 0 ? std::min(best_context, promised) : best_context;
    is_settled = is_in_place_ && target.context_tokens() >= required_context &&
                 (!spec->whole || std::ssize(target.stages) == demand->copies);
    return true;
  }
  target = {Verdict::kUnfit, shortage(all, contexts.back())};
  if (workers.empty() && announced == 0) target = {Verdict::kPending, "no worker is ready"};
  return false;
}

std::string Tenant::shortage(const Budget& all, int context_tokens) const {
  if (workers.empty()) return spec->drafting ? "the draft model's worker is missing" : "no worker is left";
  if (spec->whole)
    return std::format("no worker has the {} that the model needs",
                       format_bytes(spec->whole->members[0].device_bytes));
  return "the model does not fit the cluster: " +
         plan::find_shortage(view({all}, context_tokens).problem)->message;
}

ClusterView Tenant::view(const Share& share, int context_tokens) const {
  const Cluster& cluster = situation_->cluster;
  Budget memory;
  std::vector<plan::Allotment> allotments;
  for (const WorkerId worker_id : workers) {
    const Worker& worker = cluster.workers.at(worker_id);
    const auto useful = static_cast<std::int64_t>(
        most_useful_bytes(worker, spec->footprints.at(context_tokens), context_tokens));
    Memory& bytes = memory[worker_id] = share.memory.at(worker_id) - charge_for(worker, {});
    bytes.device = std::min(bytes.device, useful);
    allotments.push_back({share.time.contains(worker_id) ? share.time.at(worker_id) : 1, UINT64_MAX});
  }
  ClusterView view = take_view(cluster, id, *spec, context_tokens, demand->workload, memory);
  refine_profiles(cluster, id, view);
  view.problem = plan::allotted(std::move(view.problem), allotments);
  return view;
}

bool Tenant::fits(const Share& share, int context_tokens) const {
  if (!spec->whole) return !workers.empty() && !plan::find_shortage(view(share, context_tokens).problem);
  return std::ranges::any_of(workers, [&](WorkerId worker_id) {
    const Worker& worker = situation_->cluster.workers.at(worker_id);
    return !worker.join.timed &&
           !(share.memory.at(worker_id) - charge_for(worker, spec->whole->members[0])).is_short();
  });
}

plan::Need Tenant::need(const Budget& all) const {
  const ClusterView whole = view({all}, required_context);
  plan::Need need = plan::need_of(whole.problem);
  need.demand = demand->tokens_per_s / (1 + demand->workload.prompt_tokens / demand->workload.output_tokens);
  const std::vector<cluster::Curve> batch_s = std::exchange(need.batch_s, {});
  for (const auto& [worker, memory] : all) {
    const int machine = whole.machine_of(worker);
    need.batch_s.push_back(machine < 0 ? cluster::Curve() : batch_s[machine]);
    need.current.push_back(target.allotments.contains(worker) ? target.allotments.at(worker)
                                                              : plan::Allotment{});
  }
  return need;
}

Question Tenant::question(const Share& share, int context_tokens) const {
  Question question{.view = view(share, context_tokens),
                    .objective = spec->options.objective,
                    .group_size = spec->options.group_size,
                    .forced = spec->forced,
                    .has_served = demand->announced_context > 0};
  const int machines = question.view.problem.cluster.size();
  const bool has_them_whole =
      std::ranges::all_of(share.time, [](const auto& entry) { return entry.second == 1; });
  question.one_pipeline = machines > 1 && machines == situation_->local_workers && has_them_whole &&
                          machines < std::ssize(question.view.problem.model.cuts()) &&
                          question.objective != plan::Objective::kLatency;
  if (question.one_pipeline) {
    question.objective = plan::Objective::kThroughput;
    question.group_size = std::max(question.group_size, tune::kNoGroups);
  }
  return question;
}

ModelTarget Tenant::plan(const Share& share, int least_context) const {
  std::vector<int> contexts = allowed_contexts();
  std::erase_if(contexts, [&](int tokens) { return tokens < least_context || tokens > best_context; });
  while (contexts.size() > 1 && !fits(share, contexts.front())) contexts.erase(contexts.begin());
  // Speed is never a reason to go below the context that was announced.
  std::vector<int> choices = contexts;
  std::erase_if(choices, [&](int tokens) { return tokens < demand->announced_context; });
  if (searches_->refines && spec->forced.empty() && !choices.empty()) {
    const int chosen = tune::choose_context(choices, spec->options.objective,
                                            [&](int tokens) { return view(share, tokens).problem; });
    std::erase_if(contexts, [&](int tokens) { return tokens > chosen; });
  }
  std::string failure;
  for (const int tokens : contexts) {
    const Question asked = question(share, tokens);
    try {
      const plan::Outcome outcome = searches_->layout(asked);
      if (const auto* found = std::get_if<plan::Plan>(&outcome)) return target_for(asked.view, *found);
      failure = std::get<plan::NoFit>(outcome).message;
    } catch (const std::exception& error) {
      failure = error.what();
    }
  }
  return {Verdict::kUnfit, "the model does not fit the cluster: " + failure};
}

ModelTarget Tenant::target_for(const ClusterView& view, const plan::Plan& plan) const {
  const Cluster& cluster = situation_->cluster;
  // A plan that keeps the layout gives no reason of its own.
  ModelTarget planned{Verdict::kPlaced, plan.choice.empty() && target.verdict == Verdict::kPlaced
                                            ? target.reason
                                            : plan.choice};
  std::vector<std::vector<int>> holders;
  for (const plan::Group& group : plan::groups_in(plan.layout())) holders.push_back(group.machines);
  for (const auto& [worker_id, worker] : cluster.workers) {
    const int machine = view.machine_of(worker_id);
    if (machine < 0) {
      if (cluster.is_measured(worker, id))
        planned.left_out[worker_id] = "it keeps failing, and is on probation";
    } else if (plan.nodes[machine].layers.empty()) {
      const bool has_no_share = view.problem.cluster.machine(machine).max_layers == 0;
      planned.left_out[worker_id] = has_no_share ? "it serves other models" : plan.nodes[machine].left_out;
    } else if (plan.nodes[machine].group == 0) {
      holders.push_back({machine});
    }
  }
  const std::vector<const Stage*> held = cluster.live_stages_of(id);
  for (const std::vector<int>& machines : holders) {
    StageSpec& stage = planned.stages.emplace_back(stage_for(view, plan, machines));
    stage.model = id;
    const auto like =
        std::ranges::find_if(held, [&](const Stage* one) { return can_stand_for(*one, stage); });
    if (like != held.end()) stage.id = (*like)->id;
  }
  return planned;
}

}  // namespace millrace::coordinator
