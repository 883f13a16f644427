#include "coordinator/routes.h"

#include "plan/topology.h"

namespace millrace::coordinator {
namespace {

// The most exact form that leaves the link well clear of being the bottleneck. The planner's capacities are
// then for 16 bits.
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

void tell_peers(const schedule::Topology& topology, const std::optional<Flow>& flow, int activation_bits,
                Roster& roster) {
  std::set<MemberId> changed;
  // A link that the flow no longer uses stays open while its stage lives, for the sequences still on it.
  for (auto& [id, member] : roster.members()) {
    if (std::erase_if(member.peers, [&](const auto& peer) { return !roster.holder(peer.first); }) > 0)
      changed.insert(id);
  }
  for (const auto* edges : {&topology.edges, &topology.returns}) {
    for (const schedule::Edge& edge : *edges) {
      Member* from = roster.holder(edge.from);
      const Member* to = roster.holder(edge.to);
      if (from == nullptr || to == nullptr || from == to || from->peers.contains(edge.to)) continue;
      const auto& members = flow->view.members;
      const auto index = [&](const Member* member) {
        return std::ranges::find(members, member->id) - members.begin();
      };
      const int bits =
          activation_bits != 0 ? activation_bits : choose_bits(flow->plan, index(from), index(to));
      from->peers[edge.to] = {.stage = edge.to,
                              .address = to->join.peer_address,
                              .activation_bits = static_cast<std::uint8_t>(bits)};
      changed.insert(from->id);
    }
  }
  for (const MemberId id : changed) {
    const Member& member = roster.members().at(id);
    wire::PeersT peers;
    for (const auto& [stage, peer] : member.peers) peers.peers.push_back(std::make_unique<wire::PeerT>(peer));
    member.send(std::move(peers));
  }
}

}  // namespace

std::optional<Flow> install_routes(ClusterView view, int activation_bits, Roster& roster,
                                   Requests& requests) {
  std::optional<Flow> flow;
  schedule::Topology topology{.layers = view.problem.model.layers,
                              .needs_snapshots = view.problem.model.needs_snapshots};
  plan::Outcome outcome = score_remains(view.problem, view.serving);
  if (auto* plan = std::get_if<plan::Plan>(&outcome)) {
    std::vector<StageId> ids;
    ids.reserve(view.members.size());
    for (const MemberId id : view.members)
      ids.push_back(roster.members().at(id).serving.value_or(HeldStage{}).id);
    topology = plan::make_topology(view.problem, *plan, ids);
    topology.context = view.problem.context_tokens;
    flow = {std::move(view), std::move(*plan)};
  }
  for (const auto& [id, member] : roster.members()) {
    if (!member.leads()) continue;
    auto stage = std::ranges::find(topology.stages, member.serving->id, &schedule::Stage::id);
    if (stage == topology.stages.end()) {
      const auto seconds = [profile = member.profile,
                            layers = member.serving->layers.size()](const schedule::Load& load) {
        return layers * (profile->decode.at(load.decodes) + profile->prompt.at(load.prompt_tokens));
      };
      stage = topology.stages.insert(
          stage, {.id = member.serving->id, .layers = member.serving->layers, .seconds = seconds});
    }
    stage->kv_blocks = member.serving->kv_blocks;
    stage->sequences = member.serving->sequences;
    stage->limits.tokens = std::min(stage->limits.tokens, member.max_batch_tokens);
    stage->limits.decodes = std::min(stage->limits.decodes, member.max_batch_tokens);
    if (member.join.device != "cpu") stage->limits.slice_step = schedule::kGpuSliceStep;
  }
  tell_peers(topology, flow, activation_bits, roster);
  requests.step(schedule::SetTopology{std::move(topology)});
  return flow;
}

}  // namespace millrace::coordinator
