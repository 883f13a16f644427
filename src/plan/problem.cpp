#include "plan/problem.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <ranges>

#include "base/csv.h"
#include "base/error.h"
#include "base/text.h"
#include "cluster/costs.h"
#include "cluster/files.h"
#include "cluster/helix_costs.h"

namespace millrace::plan {
namespace {

Capacities read_capacities(const fs::path& path) {
  Csv table(path);
  table.find_header({"tokens_per_s"});
  const std::size_t machine = table.column({"machine"});
  const std::size_t layers = table.column({"layers"});
  const std::size_t rate = table.column({"tokens_per_s"});
  Capacities capacities;
  for (const Csv::Row& row : table.rows()) {
    const double count = table.number(row, layers);
    const double tokens_per_s = table.number(row, rate);
    if (count < 1 || count > 1e6 || count != std::floor(count) || tokens_per_s < 0) {
      throw InputError("{}: layers must be a whole number above zero, and tokens_per_s not negative",
                       table.place(row));
    }
    if (!capacities[lower(table.text(row, machine))].emplace(static_cast<int>(count), tokens_per_s).second) {
      throw InputError("{}: a second row for {} with {} layers", table.place(row), table.text(row, machine),
                       count);
    }
  }
  return capacities;
}

// One to serve, and the earlier one whose prefix it takes over.
constexpr int kLeastSequences = 2;
// Where sequences have states, memory is divided as if each used this share of the context.
constexpr double kUsualContextShare = 0.25;

std::int64_t context_blocks(const Problem& problem) {
  return (std::max(problem.context_tokens, 1) + kKvBlockTokens - 1) / kKvBlockTokens;
}

// The fewest of the range's last layers whose experts come to `bytes`, or the most that the host can hold.
int layers_to_spill(const cluster::Footprint& model, LayerRange layers, const cluster::Host& host,
                    std::uint64_t bytes) {
  if (host.memory_bytes == 0 || model.arithmetic.expert_bytes == 0) return 0;
  const auto counts = std::views::iota(0, layers.size());
  return static_cast<int>(std::ranges::partition_point(counts,
                                                       [&](int count) {
                                                         return last_experts(model, layers, count) < bytes &&
                                                                last_experts(model, layers, count + 1) <=
                                                                    host.memory_bytes;
                                                       }) -
                          counts.begin());
}

}  // namespace

std::uint64_t bytes_needed(const Problem& problem, LayerRange layers, const cluster::Host& host) {
  const cluster::Footprint& model = problem.model;
  return model.weight_bytes(layers) + model.cache_bytes(layers, context_blocks(problem), kLeastSequences) -
         last_experts(model, layers, layers_to_spill(model, layers, host, host.memory_bytes));
}

Holding holding_of(const Problem& problem, int machine, LayerRange layers) {
  const cluster::Machine& holder = problem.cluster.machine(machine);
  if (layers.empty()) return {};
  if (const auto helix = cluster::HelixCosts::of(holder))
    return {helix->limits(layers.size()).kv_blocks, std::numeric_limits<int>::max()};
  const cluster::Footprint& model = problem.model;
  Holding holding{.sequences = kMaxStageSequences};
  std::uint64_t used = model.weight_bytes(layers) + model.cache_bytes(layers, 0, kLeastSequences);
  const cluster::Totals held = model.totals(layers);
  const std::uint64_t block_bytes = std::max<std::uint64_t>(held.kv_bytes, 1) * kKvBlockTokens;
  const std::uint64_t context_bytes = context_blocks(problem) * block_bytes;
  if (used + context_bytes > holder.memory_bytes) {
    holding.host_expert_layers = layers_to_spill(
        model, layers, holder.host, used + kLeastSequences * context_bytes - holder.memory_bytes);
    used -= last_experts(model, layers, holding.host_expert_layers);
  }
  if (used >= holder.memory_bytes) return {};
  auto room =
      static_cast<std::uint64_t>(static_cast<double>(holder.memory_bytes - used) / holder.cache_factor);
  if (held.state_bytes > 0) {
    const double each =
        static_cast<double>(held.state_bytes) + kUsualContextShare * static_cast<double>(context_bytes);
    const double more = static_cast<double>(room - std::min(room, kLeastSequences * context_bytes)) / each;
    holding.sequences = static_cast<int>(std::min<double>(kLeastSequences + more, kMaxStageSequences));
    room -= (holding.sequences - kLeastSequences) * held.state_bytes;
  }
  holding.kv_blocks = static_cast<std::int64_t>(std::min<std::uint64_t>(room / block_bytes, kMaxKvBlocks));
  // No sequence is longer than the context, so where states limit them, further blocks would never be used.
  if (held.state_bytes > 0)
    holding.kv_blocks = std::min(holding.kv_blocks, holding.sequences * context_blocks(problem));
  return holding;
}

Problem read_problem(const ProblemFiles& files, const cluster::Footprint& model) {
  Problem problem{.cluster = cluster::read_cluster(files.cluster), .model = model};
  cluster::attach_profiles(problem.cluster, model, files.profiles, files.capacities.empty());
  if (files.capacities.empty()) return problem;
  problem.capacities = read_capacities(files.capacities);
  const auto listed = [&](const cluster::Machine& machine) {
    return problem.capacities.contains(lower(machine.type));
  };
  if (std::ranges::none_of(problem.cluster.machines(), listed)) {
    throw InputError("{}: no row is for a machine type of this cluster, such as \"{}\"",
                     files.capacities.string(), printable(problem.cluster.machine(0).type));
  }
  return problem;
}

}  // namespace millrace::plan
