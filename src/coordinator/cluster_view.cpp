#include "coordinator/cluster_view.h"

#include <algorithm>

namespace millrace::coordinator {
namespace {

// What handling a message costs at its two ends, beyond what a ping shows.
constexpr double kMessageS = 50e-6;
constexpr int kMostGroupFaults = 4;  // A worker with this many recent faults is not put in a group.

cluster::Link with_handling(cluster::Link link) {
  if (link.exists()) link.latency_s += kMessageS;
  return link;
}

cluster::Machine machine_for(const Worker& worker, const ModelRecord& record, const cluster::Footprint& model,
                             const Memory& memory) {
  const wire::JoinT& join = worker.join;
  cluster::Machine machine{
      .name = worker.name,
      .type = worker.name,
      .memory_bytes = static_cast<std::uint64_t>(std::max<std::int64_t>(1, memory.device)),
      .profile = record.profile,
      .is_gpu = join.device != "cpu",
      .cache_factor = model.cache_copies(join.gpus)};
  if (join.max_layers > 0) machine.max_layers = join.max_layers;
  if (record.host_bytes_per_s > 0 && memory.host > 0)
    machine.host = {static_cast<std::uint64_t>(memory.host), record.host_bytes_per_s};
  // A worker that harvests is not put in a group: while it waited for its leader it would seem idle, and side
  // tasks would run.
  machine.may_group =
      !join.timed && !join.harvests && join.gpus < 2 && worker.recent_faults < kMostGroupFaults;
  return machine;
}

void place(const Stage& stage, ClusterView& view) {
  if (std::ranges::any_of(stage.members,
                          [&](const Member& member) { return view.machine_of(member.worker) < 0; }))
    return;
  const int group = stage.members.size() > 1 ? static_cast<int>(stage.id % INT32_MAX) + 1 : 0;
  for (const Member& member : stage.members) {
    const int machine = view.machine_of(member.worker);
    view.held[machine] = {stage.layers, stage.pipeline, group, member.share};
    if (stage.state == StageState::kServing) view.serving[machine] = view.held[machine];
  }
}

}  // namespace

int ClusterView::machine_of(WorkerId worker) const {
  const auto found = std::ranges::lower_bound(workers, worker);
  return found != workers.end() && *found == worker ? static_cast<int>(found - workers.begin()) : -1;
}

ClusterView take_view(const Cluster& cluster, ModelId id, const ModelSpec& model, int context_tokens,
                      const plan::Workload& workload, const std::map<WorkerId, Memory>& memory) {
  ClusterView view{.serving = plan::Layout(memory.size()), .held = plan::Layout(memory.size())};
  plan::Problem& problem = view.problem;
  problem.model = model.footprints.at(context_tokens);
  problem.context_tokens = context_tokens;
  problem.workload = workload;
  problem.handling_s = kMessageS;

  std::vector<cluster::Machine> machines;
  for (const auto& [worker_id, bytes] : memory) {
    const Worker& worker = cluster.workers.at(worker_id);
    view.workers.push_back(worker_id);
    machines.push_back(machine_for(worker, worker.models.at(id), problem.model, bytes));
  }
  // Stages come in the order in which they were made, so the newest on each worker ends up in `held`.
  for (const Stage* stage : cluster.live_stages_of(id)) place(*stage, view);

  problem.cluster = cluster::Cluster(std::move(machines));
  for (int from = 0; from < problem.cluster.size(); ++from) {
    const cluster::Link up = with_handling(cluster.links.between(view.workers[from], 0));
    problem.cluster.set_link(from, cluster::kCoordinator, up);
    problem.cluster.set_link(cluster::kCoordinator, from, up);
    for (int to = 0; to < problem.cluster.size(); ++to) {
      if (to != from)
        problem.cluster.set_link(from, to,
                                 with_handling(cluster.links.between(view.workers[from], view.workers[to])));
    }
  }
  return view;
}

bool covers(const plan::Layout& layout, int layers) {
  for (int layer = 0; layer < layers; ++layer) {
    if (std::ranges::none_of(layout, [&](const auto& placement) { return placement.layers.contains(layer); }))
      return false;
  }
  return true;
}

plan::Outcome score_remains(const plan::Problem& problem, plan::Layout layout) {
  if (!covers(layout, problem.model.layers)) return plan::NoFit{.message = "some layers have no worker"};
  plan::Outcome outcome = plan::score_layout(problem, layout);
  if (std::holds_alternative<plan::Plan>(outcome)) return outcome;
  for (plan::Placement& placement : layout) placement.pipeline = 0;
  return plan::score_layout(problem, layout);
}

}  // namespace millrace::coordinator
