#include "coordinator/describe.h"

#include <ctime>
#include <nlohmann/json.hpp>

namespace millrace::coordinator {
namespace {

constexpr double kShownAbsenceS = 3600;

const wire::StageStatusT& status_of(const Worker& worker, StageId stage) {
  static const wire::StageStatusT kNone;
  const auto found =
      std::ranges::find(worker.status.stages, stage, [](const auto& status) { return status->stage; });
  return found == worker.status.stages.end() ? kNone : **found;
}

double per_second(const Worker& worker, std::uint64_t tokens) {
  return worker.status.interval_s > 0 ? static_cast<double>(tokens) / worker.status.interval_s : 0;
}

const char* state_of(const Worker& worker, const Stage& stage, bool is_measured) {
  if (worker.state == WorkerState::kDraining) return "draining";
  if (stage.id != 0) return stage.state == StageState::kServing ? "serving" : "loading";
  return is_measured ? "spare" : "measuring";
}

Json describe_transfer(const Stage& stage, WorkerId worker) {
  if (stage.state != StageState::kFetching || !stage.transfers.contains(worker)) return nullptr;
  const wire::TransferT& transfer = stage.transfers.at(worker);
  const auto left_bytes = static_cast<double>(transfer.total_bytes - transfer.done_bytes);
  return {{"done_bytes", transfer.done_bytes},
          {"total_bytes", transfer.total_bytes},
          {"bytes_per_s", transfer.bytes_per_s},
          {"left_s", left_bytes / std::max(1.0, transfer.bytes_per_s)},
          {"source", transfer.source}};
}

Json describe_unreachable(const Cluster& cluster, WorkerId from) {
  Json list = Json::array();
  const auto& all = cluster.links.measurements();
  for (auto next = all.lower_bound({from, 0}); next != all.end() && next->first.first == from; ++next) {
    const WorkerId to = next->first.second;
    if (next->second.link.exists() || (to != 0 && cluster.workers.at(to).is_absent())) continue;
    list.push_back(
        {{"to", to == 0 ? Json() : Json(cluster.workers.at(to).name)}, {"error", next->second.error}});
  }
  return list;
}

// `stage` has no id if the worker holds nothing of the model.
Json describe_node(const Cluster& cluster, const Worker& worker, ModelId model, const Stage& stage) {
  const ModelRecord& record = worker.models.at(model);
  const Member member = stage.id != 0 ? *stage.member(worker.id) : Member{};
  const wire::StageStatusT& status = status_of(worker, stage.id);
  const double uptime_s = worker.status.uptime_s + cluster.now_s - worker.status_s;
  Json tasks = Json::array();
  for (const auto& task : worker.status.side_tasks)
    tasks.push_back({{"name", task->name}, {"state", task->state}, {"steps", task->steps}});
  return {{"name", worker.name},
          {"stored_bytes", worker.stored_bytes},
          {"store_limit_bytes", worker.store_limit_bytes},
          {"layers", stage.id == 0 ? Json() : Json::array({stage.layers.begin, stage.layers.end})},
          {"stage", stage.id},
          {"pipeline", stage.pipeline},
          {"group", stage.members.size() > 1 ? Json(stage.leader()) : Json()},
          {"share", member.share},
          {"state", state_of(worker, stage, cluster.is_measured(worker, model))},
          {"tokens_processed", record.tokens_processed},
          {"tokens_per_s", per_second(worker, status.tokens)},
          {"speed", record.speed},
          {"address", worker.join.peer_address},
          {"version", worker.join.version},
          {"device", worker.join.device},
          {"kernels", worker.join.kernels},
          {"timed", worker.join.timed},
          {"threads", worker.join.threads},
          {"memory_bytes", worker.join.memory_bytes},
          {"weight_bytes", member.weight_bytes},
          {"fetched_bytes", record.fetched_bytes},
          {"kv_bytes", member.cache_bytes},
          {"sequences", stage.sequences},
          {"host_expert_layers", stage.host_expert_layers},
          {"expert_cache_bytes", stage.expert_cache_bytes},
          {"kv_blocks", stage.kv_blocks},
          // The worker's own count, which includes cached blocks.
          {"kv_blocks_allocated", status.kv_blocks_used},
          {"busy_s", record.busy_s},
          {"harvested_s", worker.status.harvested_s},
          {"idle_s", std::max(0.0, uptime_s - record.busy_s - worker.status.harvested_s)},
          {"side_tasks", std::move(tasks)},
          {"unreachable", describe_unreachable(cluster, worker.id)}};
}

}  // namespace

Json describe_nodes(const Cluster& cluster, ModelId model, const ModelTarget& target) {
  static const Stage kNone;
  std::map<WorkerId, const Stage*> shown;  // A worker's serving stage, or else its newest.
  std::map<WorkerId, Json> transfers;
  for (const Stage* stage : cluster.live_stages_of(model)) {
    for (const Member& member : stage->members) {
      const Stage*& earlier = shown[member.worker];
      if (earlier == nullptr || earlier->state != StageState::kServing) earlier = stage;
      transfers[member.worker] = describe_transfer(*stage, member.worker);
    }
  }
  Json nodes = Json::array();
  for (const auto& [id, worker] : cluster.workers) {
    if (worker.is_absent() || !worker.models.at(model).is_suited) continue;
    Json& node =
        nodes.emplace_back(describe_node(cluster, worker, model, shown.contains(id) ? *shown[id] : kNone));
    node["transfer"] = transfers[id];
    node["reason"] = !shown.contains(id) && target.left_out.contains(id) ? target.left_out.at(id) : "";
    node["time_share"] = target.allotments.contains(id) ? target.allotments.at(id).time : 1;
  }
  return nodes;
}

Json describe_absent(const Cluster& cluster, const std::set<std::string>& missing) {
  Json absent = Json::array();
  for (const auto& [name, departure] : cluster.departures) {
    const double away_s = static_cast<double>(std::time(nullptr)) - departure.unix_s;
    if (!missing.contains(name) && (departure.kind != "lost" || away_s > kShownAbsenceS)) continue;
    const bool is_awaited =
        std::ranges::count(cluster.workers, name, [](const auto& entry) { return entry.second.name; }) > 0;
    absent.push_back({{"name", name},
                      {"state", is_awaited ? "away" : "gone"},
                      {"since", departure.unix_s},
                      {"reason", departure.detail}});
  }
  return absent;
}

Json describe_links(const Cluster& cluster, const Flow& flow) {
  Json links = Json::array();
  const auto worker_at = [&](int machine) {
    return machine == cluster::kCoordinator ? nullptr : &cluster.workers.at(flow.view.workers[machine]);
  };
  for (const plan::Edge& edge : flow.plan.edges) {
    const Worker* from = worker_at(edge.from);
    const Worker* to = worker_at(edge.to);
    const StageId next_stage = to != nullptr ? flow.stages[edge.to] : schedule::kCoordinator;
    const Worker& counter = from != nullptr ? *from : *to;
    const wire::StageStatusT& status = status_of(counter, flow.stages[from != nullptr ? edge.from : edge.to]);
    std::uint64_t tokens = from == nullptr ? status.entered_tokens : 0;
    for (const wire::Sent& sent : status.sent)
      tokens += from != nullptr && sent.stage() == next_stage ? sent.tokens() : 0;
    const cluster::Link& measured = flow.view.problem.cluster.link(edge.from, edge.to);
    Json& link = links.emplace_back();
    link["from"] = from != nullptr ? Json(from->name) : Json();
    link["to"] = to != nullptr ? Json(to->name) : Json();
    link["flow_tokens_per_s"] = edge.flow_tokens_per_s;
    link["tokens_per_s"] = per_second(counter, tokens);
    link["latency_s"] = measured.latency_s;
    link["bytes_per_s"] = measured.bytes_per_s;
    link["bottleneck"] = edge.in_min_cut;
    if (from != nullptr && from->peers.contains(next_stage))
      link["activation_bits"] = from->peers.at(next_stage);
  }
  return links;
}

Json describe_events(const Cluster& cluster, ModelId model) {
  Json events = Json::array();
  for (const Event& event : cluster.events) {
    if (event.model == 0 || event.model == model)
      events.push_back(
          {{"time", event.unix_s}, {"kind", event.kind}, {"worker", event.worker}, {"detail", event.detail}});
  }
  return events;
}

}  // namespace millrace::coordinator
