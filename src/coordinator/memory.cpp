#include "coordinator/memory.h"

#include "wire/address.h"

namespace millrace::coordinator {
namespace {

// The most cache that is worth giving a model: KV for kUsefulKvTokens or for two contexts, whichever is more,
// and if its layers keep a state for each sequence, the states of kUsefulSequences.
constexpr std::int64_t kUsefulKvTokens = 65536;
constexpr int kUsefulSequences = 96;

// Returns all the memory that the ledger may charge to a worker. A GPU's offer leaves out the working memory
// of one stage, which is added back here because charge_for() charges it to every stage.
Memory limit_of(const wire::JoinT& join) {
  return {static_cast<std::int64_t>(join.memory_bytes + join.working_bytes),
          static_cast<std::int64_t>(join.host_memory_bytes)};
}

// The main memory that a GPU may put experts and snapshots in, given how many GPUs share what is free.
std::uint64_t host_share_of(const wire::JoinT& join, std::uint64_t sharers, const cluster::Totals& wanted) {
  const std::uint64_t offered = join.host_memory_bytes / (join.host_memory_is_chosen ? 1 : sharers);
  // Snapshots may take only a quarter, which leaves the rest to the machine's CPU worker, unless
  // --host-memory was given.
  const std::uint64_t for_snapshots = join.host_memory_is_chosen ? offered : offered / 4;
  return std::min(offered,
                  wanted.expert_bytes + std::min(for_snapshots, kMaxStageSequences * wanted.snapshot_bytes));
}

void share_one_machine(const std::vector<const Worker*>& workers, const cluster::Totals& wanted,
                       std::map<WorkerId, Memory>& memory) {
  const auto count = [&](const auto& test) {
    return std::ranges::count_if(workers, [&](const Worker* worker) { return test(worker->join); });
  };
  const auto host_sharers =
      count([](const auto& join) { return join.host_memory_bytes > 0 && !join.host_memory_is_chosen; });
  // Main memory must be counted only once, so the GPUs take their part first and the CPU gets the rest.
  std::uint64_t taken_by_gpus = 0;
  for (const Worker* worker : workers) {
    const wire::JoinT& join = worker->join;
    const std::uint64_t host = join.host_memory_bytes > 0 ? host_share_of(join, host_sharers, wanted) : 0;
    memory[worker->id].host = static_cast<std::int64_t>(host);
    if (join.device != "cpu") taken_by_gpus += join.unified ? join.memory_bytes : host;
  }
  for (const Worker* worker : workers) {
    const wire::JoinT& join = worker->join;
    if (join.memory_is_chosen) continue;
    std::uint64_t taken = join.device == "cpu" ? taken_by_gpus : 0;
    for (const Worker* other : workers)
      taken += other->join.only_drafts && other->join.device == join.device ? other->join.memory_bytes : 0;
    const std::uint64_t left = join.memory_bytes - std::min(join.memory_bytes, taken);
    const auto sharers =
        count([&](const auto& other) { return other.device == join.device && !other.memory_is_chosen; });
    memory[worker->id].device = static_cast<std::int64_t>(left / sharers + join.working_bytes);
  }
}

}  // namespace

Memory charge_for(const Worker& worker, const Member& member) {
  return {static_cast<std::int64_t>(member.device_bytes + worker.join.working_bytes),
          static_cast<std::int64_t>(member.host_bytes)};
}

Memory free_memory(const Cluster& cluster, const Worker& worker) {
  Memory left = limit_of(worker.join);
  for (const auto& [id, stage] : cluster.stages) {
    const Member* member = stage.takes_memory ? stage.member(worker.id) : nullptr;
    const bool has_freed_it = stage.state == StageState::kUnloading && !stage.awaited.contains(worker.id);
    if (member != nullptr && !has_freed_it) left -= charge_for(worker, *member);
  }
  return left;
}

std::map<WorkerId, Memory> plannable_memory(const Cluster& cluster,
                                            const std::vector<const ModelSpec*>& models) {
  cluster::Totals wanted;
  for (const ModelSpec* model : models) {
    if (model->whole) continue;
    const cluster::Totals all = model->footprints.begin()->second.totals({0, model->layers()});
    wanted.expert_bytes += all.expert_bytes;
    wanted.snapshot_bytes += all.snapshot_bytes;
  }
  std::map<WorkerId, Memory> memory;
  // Machines are told apart by host name and address together, since two machines can have the same name.
  std::map<std::pair<std::string, std::string>, std::vector<const Worker*>> machines;
  for (const auto& [id, worker] : cluster.workers) {
    memory[id] = {.device = limit_of(worker.join).device};
    if (!worker.join.timed)
      machines[{worker.join.host, wire::Address::parse(worker.join.peer_address, "").host}].push_back(
          &worker);
  }
  for (const auto& [machine, workers] : machines) share_one_machine(workers, wanted, memory);
  // A worker keeps the memory that it has already filled, even if another worker joins on its machine later.
  for (const auto& [id, worker] : cluster.workers) {
    const Memory held = limit_of(worker.join) - free_memory(cluster, worker);
    memory[id] = {std::max(memory[id].device, held.device), std::max(memory[id].host, held.host)};
  }
  return memory;
}

std::uint64_t most_useful_bytes(const Worker& worker, const cluster::Footprint& model, int context_tokens) {
  const wire::JoinT& join = worker.join;
  if (join.memory_is_chosen || join.timed || join.device != "cpu") return join.memory_bytes;
  const LayerRange all{0, model.layers};
  const std::int64_t kv_tokens = std::max(kUsefulKvTokens, 2 * std::int64_t{context_tokens});
  return model.weight_bytes(all) + model.cache_bytes(all, kv_tokens / kKvBlockTokens, kUsefulSequences);
}

}  // namespace millrace::coordinator
