#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "base/files.h"
#include "base/types.h"
#include "cluster/cluster.h"
#include "cluster/footprint.h"

namespace millrace::model {
struct Shape;
}

namespace millrace::plan {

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

struct Problem {
  cluster::Cluster cluster;  // Each machine needs a profile, unless `capacities` is given.
  cluster::Footprint model;
  int context_tokens = 4096;  // Every stage keeps KV room for one request this long.
  int max_batch = 256;        // Decode passes in one batch, where a profile sets no limit.
  Workload workload;
  Capacities capacities;  // If any, they replace the flow graph's node capacities and the memory limits.
};

// With 16-bit KV and activations; a caller that uses other sizes changes those two fields.
cluster::Footprint footprint_of(const model::Shape& shape);

// Keeps a stage's KV tokens within an int.
inline constexpr std::int64_t kMaxKvBlocks = 1 << 26;

// The KV blocks left on a machine that holds `layers`; 0 if the weights alone do not fit.
std::int64_t kv_blocks(const Problem& problem, int machine, LayerRange layers);

// What `plan` and `simulate` take on the command line. Empty paths are not given.
struct ProblemFiles {
  fs::path cluster;
  fs::path profiles;
  fs::path capacities;
};

// Throws InputError naming the place and the cause.
Problem read_problem(const ProblemFiles& files, const cluster::Footprint& model);

}  // namespace millrace::plan
