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

// Returns the worker's memory less its stages that are loading, loaded or unloading. No stage is loaded
// unless it fits in what is left.
Memory free_memory(const Cluster& cluster, const Worker& worker);

// Returns what the planner may fill on each worker. Workers on one machine that were given no --memory share
// the machine's free memory.
std::map<WorkerId, Memory> plannable_memory(const Cluster& cluster,
                                            const std::vector<const ModelSpec*>& models);

// Returns the most memory that one model may take on a worker. A CPU worker without --memory is limited to
// what the model can put to good use, since the prefix cache fills whatever it is given, and other programs
// need main memory too.
std::uint64_t most_useful_bytes(const Worker& worker, const cluster::Footprint& model, int context_tokens);

}  // namespace millrace::coordinator
