#pragma once

#include "coordinator/model_spec.h"

// The ledger of the workers' memory. Nothing else decides what a worker may hold, not even the worker.
namespace millrace::coordinator {

// Bytes of a worker's own memory, and of the main memory beside a GPU. They are negative where memory is
// short.
struct Memory {
  std::int64_t device = 0;
  std::int64_t host = 0;

  [[nodiscard]] bool is_short() const { return device < 0 || host < 0; }
  Memory operator-(const Memory& other) const { return {device - other.device, host - other.host}; }
  Memory& operator-=(const Memory& other) { return *this = *this - other; }
};

// What a member's part of a stage takes, with a GPU's working memory.
Memory charge_for(const Worker& worker, const Member& member);

// What the worker has left beside the stages that are in memory, or on their way in or out. No stage is
// loaded unless it fits into this.
Memory free_memory(const Cluster& cluster, const Worker& worker);

// What the planner may fill on each worker. Workers on one machine that were not told how much to take share
// what it has free.
std::map<WorkerId, Memory> plannable_memory(const Cluster& cluster,
                                            const std::vector<const ModelSpec*>& models);

// The most that one model takes of a worker. Without --memory, a CPU gives it no more than it can well use,
// since the prefix cache fills whatever it is given, and main memory has other users.
std::uint64_t most_useful_bytes(const Worker& worker, const cluster::Footprint& model, int context_tokens);

}  // namespace millrace::coordinator
