#include "coordinator/routes.h"

#include "plan/topology.h"

namespace millrace::coordinator {
namespace {

// Returns the most bits per activation that leave the link well clear of being the bottleneck. When bits are
// chosen for each link, the plan's link capacities assume 16 bits.
int choose_bits(const plan::Plan& plan, int from, int to) {
  for (const plan::Edge& edge : plan.edges) {
    if (edge.from != from || edge.to != to) continue;
    const double demand =
        std::min(plan.nodes[from].capacity_tokens_per_s, plan.nodes[to].capacity_tokens_per_s);
    if (edge.capacity_tokens_per_s < 2 * demand) return 8;
    if (edge.capacity_tokens_per_s < 20 * demand) return 16;
  }
  return 32;
}

// The speed of the worker's slowest measured link to another worker.
std::optional<double> slowest_link(const Cluster& cluster, const Worker& worker) {
  std::optional<double> slowest;
  const auto& all = cluster.links.measurements();
  for (auto next = all.upper_bound({worker.id, 0}); next != all.end() && next->first.first == worker.id;
       ++next) {
    const cluster::Link& link = next->second.link;
    if (link.exists()) slowest = std::min(link.bytes_per_s, slowest.value_or(link.bytes_per_s));
  }
  return slowest;
}

}  // namespace

std::optional<Flow> solve_flow(const Cluster& cluster, ModelId id, const ModelSpec& model,
                               const plan::Workload& workload, const std::vector<const Stage*>& stages) {
  plan::Layout layers;
  std::map<WorkerId, Memory> memory;
  std::map<WorkerId, StageId> stage_ids;
  int context = model.options.context_tokens;
  for (const Stage* stage : stages) {
    layers.push_back({stage->layers});
    context = std::min(context, stage->context_tokens);
    for (const Member& member : stage->members) {
      memory[member.worker] = {
          static_cast<std::int64_t>(member.budget_bytes),
          static_cast<std::int64_t>(cluster.workers.at(member.worker).join.host_memory_bytes)};
      stage_ids[member.worker] = stage->id;
    }
  }
  if (!covers(layers, model.layers())) return std::nullopt;
  Flow flow{take_view(cluster, id, model, context, workload, memory)};
  // A group that is serving keeps its route, even if a member has since become unfit for a new group.
  for (int machine = 0; machine < flow.view.problem.cluster.size(); ++machine)
    flow.view.problem.cluster.machine(machine).may_group = true;
  plan::Outcome outcome = score_remains(flow.view.problem, flow.view.serving);
  if (!std::holds_alternative<plan::Plan>(outcome)) return std::nullopt;
  flow.plan = std::get<plan::Plan>(std::move(outcome));
  for (const auto& [worker, stage] : stage_ids) flow.stages.push_back(stage);
  return flow;
}

std::vector<LinkEnds> links_in_use(const Flow& flow) {
  std::vector<LinkEnds> used;
  for (const plan::Edge& edge : flow.plan.edges) {
    if (edge.route_share <= 0) continue;
    const bool is_between_workers = edge.from != cluster::kCoordinator && edge.to != cluster::kCoordinator;
    const int from = edge.from == cluster::kCoordinator ? edge.to : edge.from;
    used.emplace_back(flow.view.workers[from], is_between_workers ? flow.view.workers[edge.to] : 0);
  }
  return used;
}

schedule::Topology topology_of(const Cluster& cluster, ModelId id, const ModelSpec& model,
                               const std::optional<Flow>& flow) {
  schedule::Topology topology{.layers = model.layers(),
                              .needs_snapshots = model.footprints.begin()->second.needs_snapshots};
  if (flow) topology = plan::make_topology(flow->view.problem, flow->plan, flow->stages);
  for (const Stage* held : cluster.live_stages_of(id)) {
    if (held->state != StageState::kServing) continue;
    const Worker& leader = cluster.workers.at(held->leader());
    const ModelRecord& record = leader.models.at(id);
    auto stage = std::ranges::find(topology.stages, held->id, &schedule::Stage::id);
    if (stage == topology.stages.end()) {
      const cluster::StageCosts costs({.profile = record.profile}, model.footprints.begin()->second,
                                      held->layers);
      stage = topology.stages.insert(
          stage, {held->id, held->layers, 0, std::bind_front(&cluster::StageCosts::seconds, costs)});
    }
    stage->kv_blocks = held->kv_blocks;
    stage->sequences = held->sequences;
    stage->store = plan::store_of(model.footprints.begin()->second, held->layers);
    stage->store.holder = leader.has_store() ? leader.id : 0;
    stage->store.fetch_bytes_per_s = slowest_link(cluster, leader).value_or(stage->store.fetch_bytes_per_s);
    stage->is_away = cluster.is_away(*held);
    stage->limits.tokens = std::min(stage->limits.tokens, record.max_batch_tokens);
    stage->limits.decodes = std::min(stage->limits.decodes, record.max_batch_tokens);
    if (leader.join.device != "cpu") stage->limits.chunk_step = schedule::kGpuChunkStep;
  }
  return topology;
}

void open_links(Cluster& cluster, const schedule::Topology& topology, const std::optional<Flow>& flow,
                int activation_bits) {
  std::set<WorkerId> changed;
  for (const auto* edges : {&topology.edges, &topology.returns}) {
    for (const schedule::Edge& edge : *edges) {
      if (edge.from == schedule::kCoordinator || edge.to == schedule::kCoordinator) continue;
      Worker& from = cluster.workers.at(cluster.stages.at(edge.from).leader());
      if (from.peers.contains(edge.to)) continue;
      const int to = flow->view.machine_of(cluster.stages.at(edge.to).leader());
      from.peers[edge.to] = activation_bits != 0
                                ? activation_bits
                                : choose_bits(flow->plan, flow->view.machine_of(from.id), to);
      changed.insert(from.id);
    }
  }
  for (const WorkerId id : changed) send_peers(cluster, cluster.workers.at(id));
}

void send_peers(const Cluster& cluster, const Worker& worker) {
  wire::PeersT message;
  for (const auto& [stage, bits] : worker.peers) {
    message.peers.push_back(std::make_unique<wire::PeerT>(
        wire::PeerT{.stage = stage,
                    .address = cluster.workers.at(cluster.stages.at(stage).leader()).join.peer_address,
                    .activation_bits = static_cast<std::uint8_t>(bits)}));
  }
  worker.send(std::move(message));
}

}  // namespace millrace::coordinator
