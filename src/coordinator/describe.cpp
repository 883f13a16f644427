#include "coordinator/describe.h"

#include <nlohmann/json.hpp>

#include "base/system.h"

namespace millrace::coordinator {
namespace {

std::string state_of(const Member& member) {
  if (member.draining) return "draining";
  if (member.serving) return "serving";
  if (member.next) return "loading";
  return member.is_measured() || !member.left_out.empty() ? "spare" : "measuring";
}

const plan::Node* node_in_flow(const Deployment& deployment, MemberId id) {
  if (!deployment.flow()) return nullptr;
  const auto& members = deployment.flow()->view.members;
  const auto found = std::ranges::find(members, id);
  return found == members.end() ? nullptr : &deployment.flow()->plan.nodes[found - members.begin()];
}

Json unreachable_from(const Member& member, const Roster& roster) {
  Json list = Json::array();
  for (const auto& [to, measured] : member.links) {
    if (measured.link.exists()) continue;
    list.push_back(
        {{"to", to == 0 ? Json() : Json(roster.members().at(to).name)}, {"error", measured.error}});
  }
  return list;
}

double tokens_per_s(const Member* from, const Member* to) {
  const wire::StatusT& status = (from != nullptr ? from : to)->status;
  if (!(status.interval_s > 0)) return 0;
  if (from == nullptr) return static_cast<double>(status.entered_tokens) / status.interval_s;
  const StageId stage = to != nullptr ? to->serving->id : schedule::kCoordinator;
  const auto sent = std::ranges::find(status.sent, stage, &wire::Sent::stage);
  return sent == status.sent.end() ? 0 : static_cast<double>(sent->tokens()) / status.interval_s;
}

}  // namespace

Json describe_member(const Member& member) {
  const wire::StatusT& status = member.status;
  Json tasks = Json::array();
  for (const auto& task : status.side_tasks)
    tasks.push_back({{"name", task->name}, {"state", task->state}, {"steps", task->steps}});
  const HeldStage stage = member.serving.value_or(member.next.value_or(HeldStage{}));
  const wire::TransferT& transfer = member.transfer;
  const bool fetches =
      member.next && member.next->id == transfer.stage && transfer.done_bytes < transfer.total_bytes;
  const auto left_bytes = static_cast<double>(transfer.total_bytes - transfer.done_bytes);
  return {{"name", member.name},
          {"layers", stage.layers.empty() ? Json() : Json::array({stage.layers.begin, stage.layers.end})},
          {"pipeline", stage.pipeline},
          {"group", stage.group.empty() ? Json() : Json(stage.group[0])},
          {"share", stage.group.empty() ? 1 : stage.share.weights[stage.share.member]},
          {"state", state_of(member)},
          {"reason", stage.layers.empty() ? member.left_out : ""},
          {"time_share", member.allotment ? member.allotment->time : 1},
          {"tokens_processed", status.tokens_processed},
          {"tokens_per_s", member.tokens_per_s},
          {"speed", status.speed},
          {"address", member.join.peer_address},
          {"version", member.join.version},
          {"device", member.join.device},
          {"kernels", member.join.kernels},
          {"timed", member.join.timed},
          {"threads", member.join.threads},
          {"memory_bytes", member.join.memory_bytes},
          {"weight_bytes", stage.weight_bytes},
          {"fetched_bytes", member.fetched_bytes},
          {"transfer", fetches ? Json{{"done_bytes", transfer.done_bytes},
                                      {"total_bytes", transfer.total_bytes},
                                      {"bytes_per_s", transfer.bytes_per_s},
                                      {"left_s", left_bytes / std::max(1.0, transfer.bytes_per_s)},
                                      {"source", transfer.source}}
                               : Json()},
          {"kv_bytes", stage.cache_bytes},
          {"sequences", stage.sequences},
          {"host_expert_layers", stage.host_expert_layers},
          {"expert_cache_bytes", stage.expert_cache_bytes},
          {"kv_blocks", stage.kv_blocks},
          {"kv_blocks_allocated", status.kv_blocks_used},  // The worker's own count, cached ones included.
          {"busy_s", status.busy_s},
          {"harvested_s", status.harvested_s},
          {"idle_s", std::max(0.0, status.uptime_s - status.busy_s - status.harvested_s)},
          {"side_tasks", std::move(tasks)}};
}

Json describe_nodes(const Roster& roster, const Deployment& deployment, const Requests& requests) {
  Json nodes = Json::array();
  for (const auto& [id, member] : roster.members()) {
    const schedule::StageUse use =
        member.serving ? requests.scheduler().use(member.serving->id) : schedule::StageUse{};
    const plan::Node* planned = node_in_flow(deployment, id);
    Json& node = nodes.emplace_back(describe_member(member));
    node["bottleneck"] = planned != nullptr && planned->in_min_cut;
    node["kv_blocks_used"] = use.used_blocks;
    node["kv_blocks_cached"] = use.cached_blocks;
    node["unreachable"] = unreachable_from(member, roster);
  }
  return nodes;
}

Json describe_links(const Roster& roster, const Deployment& deployment) {
  Json links = Json::array();
  if (!deployment.flow()) return links;
  const auto& [view, plan] = *deployment.flow();
  const auto member = [&](int machine) {
    return machine == cluster::kCoordinator ? nullptr : &roster.members().at(view.members[machine]);
  };
  for (const plan::Edge& edge : plan.edges) {
    const Member* from = member(edge.from);
    const Member* to = member(edge.to);
    Json& link = links.emplace_back();
    link["from"] = from != nullptr ? Json(from->name) : Json();
    link["to"] = to != nullptr ? Json(to->name) : Json();
    link["flow_tokens_per_s"] = edge.flow_tokens_per_s;
    link["tokens_per_s"] = tokens_per_s(from, to);
    link["latency_s"] = view.problem.cluster.link(edge.from, edge.to).latency_s;
    link["bytes_per_s"] = view.problem.cluster.link(edge.from, edge.to).bytes_per_s;
    link["bottleneck"] = edge.in_min_cut;
    if (from != nullptr && to != nullptr && from->peers.contains(to->serving->id)) {
      link["activation_bits"] = from->peers.at(to->serving->id).activation_bits;
    }
  }
  return links;
}

Json describe_events(const Roster& roster) {
  Json events = Json::array();
  for (const Event& event : roster.events()) {
    events.push_back(
        {{"time", event.unix_s}, {"kind", event.kind}, {"worker", event.worker}, {"detail", event.detail}});
  }
  return events;
}

}  // namespace millrace::coordinator
