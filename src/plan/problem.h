#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "base/files.h"
#include "base/types.h"
#include "cluster/cluster.h"
#include "cluster/footprint.h"

namespace millrace::plan {

struct Lengths {
  int prompt_tokens = 0;
  int output_tokens = 0;

  bool operator==(const Lengths&) const = default;
};

// The requests to plan for, as means.
struct Workload {
  double prompt_tokens = 750;
  double output_tokens = 250;
  // The tokens that a running request holds in KV, averaged over decode passes. 0: prompt + output / 2.
  double resident_tokens = 0;

  [[nodiscard]] double resident() const {
    return resident_tokens > 0 ? resident_tokens : prompt_tokens + output_tokens / 2;
  }
};

// Tokens a second by machine type (in lower case) and layer count. A missing count is not allowed.
using Capacities = std::map<std::string, std::map<int, double>>;

// The planner's input: a cluster, a model and the requests to serve.
struct Problem {
  cluster::Cluster cluster;  // Each machine needs a profile, unless `capacities` is given.
  cluster::Footprint model;
  int context_tokens = 4096;  // Every stage keeps KV room for one request this long.
  int max_batch = 256;        // Decode passes in one batch, where a profile sets no limit.
  int most_requests = kMaxStageSequences * 1024;  // KV room for more requests than this is worth nothing.
  Workload workload;
  double handling_s = 0;  // The part of each link's latency that a group, with its own pipes, does not pay.
  // If not empty, these replace the flow graph's node capacities and the memory limits.
  Capacities capacities;
};

// Keeps a stage's KV tokens within an int.
inline constexpr std::int64_t kMaxKvBlocks = 1 << 26;

// How a machine that holds some layers uses its memory.
struct Holding {
  std::int64_t kv_blocks = 0;  // 0 if the layers do not fit.
  int sequences = 0;
  int host_expert_layers = 0;  // This many of the last layers keep their experts in the host's memory.
  std::uint64_t expert_cache_bytes = 0;  // The GPU memory that caches the most recently used experts.
  std::uint64_t host_bytes = 0;   // The weights and caches that lie in host memory: experts and snapshots.
  std::uint64_t added_bytes = 0;  // What the GPU holds besides weights, caches and its usual working memory.
};
Holding holding_of(const Problem& problem, int machine, LayerRange layers);

// The least of a machine's own memory that the layers take, with the caches of one request as long as the
// context.
std::uint64_t bytes_needed(const Problem& problem, LayerRange layers, const cluster::Machine& holder = {});

// The files that `plan` and `simulate` take on the command line. An empty path means that none was given.
struct ProblemFiles {
  fs::path cluster;
  fs::path profiles;
  fs::path capacities;
};

// Throws InputError naming the place and the cause.
Problem read_problem(const ProblemFiles& files, const cluster::Footprint& model);

}  // namespace millrace::plan
