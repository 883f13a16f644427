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

// A stage needs room for one sequence to serve, and for the earlier one whose prefix that sequence takes
// over.
constexpr int kLeastSequences = 2;
// Where sequences have states, memory is divided as if each used this share of the context.
constexpr double kUsualContextShare = 0.25;
// With a long context that would allow very few, though most requests are far shorter. So up to this many
// sequences may have half of the room that one whole context leaves.
constexpr int kAssuredSequences = 48;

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

// Puts experts in the host until the GPU has `bytes` to spare, if the host can hold them.
void spill(const cluster::Footprint& model, LayerRange layers, const cluster::Host& host, std::uint64_t bytes,
           Holding& holding) {
  const std::uint64_t sent = sent_expert_bytes(model, layers);
  const int count = layers_to_spill(model, layers, host, bytes + sent);
  const std::uint64_t spilled = last_experts(model, layers, count);
  if (spilled <= sent) return;
  holding.host_expert_layers = count;
  holding.host_bytes = spilled;
  holding.added_bytes += sent;

  // What stays on the GPU can be whole layers, or a cache for all of them.
  const std::uint64_t all = model.totals(layers).expert_bytes;
  if (all > host.memory_bytes || all == spilled ||
      time_left_by_cache(model, layers, host, all - spilled) >=
          static_cast<double>(spilled) / static_cast<double>(all))
    return;
  holding.host_expert_layers = layers.size();
  holding.host_bytes = all;
  holding.added_bytes += holding.expert_cache_bytes = all - spilled;
}

// Divides `room` between the states of further sequences and blocks of KV, and returns what is left for
// blocks.
std::uint64_t add_sequences(const cluster::Totals& held, const cluster::Machine& holder,
                            std::uint64_t context_bytes, std::uint64_t room, Holding& holding) {
  const auto count_for = [&](std::uint64_t state_bytes) {
    const double each =
        static_cast<double>(state_bytes) + kUsualContextShare * static_cast<double>(context_bytes);
    const double count = static_cast<double>(room - std::min(room, kLeastSequences * context_bytes)) / each;
    const std::uint64_t half_of_rest = (room - std::min(room, context_bytes)) / 2;
    const std::uint64_t assured =
        std::min<std::uint64_t>(half_of_rest / state_bytes, kAssuredSequences - kLeastSequences);
    return std::max(
        assured, static_cast<std::uint64_t>(std::min<double>(count, kMaxStageSequences - kLeastSequences)));
  };
  // A GPU's snapshots lie in its host. Where that offers too little memory, the GPU's own still limits them.
  const std::uint64_t host_room =
      holder.host.memory_bytes - std::min(holder.host.memory_bytes, holding.host_bytes);
  const std::uint64_t alone = count_for(held.state_bytes);
  const std::uint64_t with_host =
      held.snapshot_bytes == 0
          ? 0
          : std::min(count_for(held.state_bytes - held.snapshot_bytes), host_room / held.snapshot_bytes);
  const std::uint64_t more = std::max(alone, with_host);
  const std::uint64_t in_host = with_host > alone ? more * held.snapshot_bytes : 0;
  holding.sequences = kLeastSequences + static_cast<int>(more);
  holding.host_bytes += in_host;
  return room - (more * held.state_bytes - in_host);
}

}  // namespace

std::uint64_t bytes_needed(const Problem& problem, LayerRange layers, const cluster::Machine& holder) {
  const cluster::Footprint& model = problem.model;
  Holding holding{.added_bytes = holder.is_gpu ? model.gathered_bytes : 0};
  spill(model, layers, holder.host, holder.host.memory_bytes, holding);
  return model.weight_bytes(layers) + model.cache_bytes(layers, context_blocks(problem), kLeastSequences) +
         holding.added_bytes - holding.host_bytes;
}

Holding holding_of(const Problem& problem, int machine, LayerRange layers) {
  const cluster::Machine& holder = problem.cluster.machine(machine);
  if (layers.empty()) return {};
  if (const auto helix = cluster::HelixCosts::of(holder))
    return {helix->limits(layers.size()).kv_blocks, std::numeric_limits<int>::max()};
  const cluster::Footprint& model = problem.model;
  Holding holding{.sequences = kMaxStageSequences, .added_bytes = holder.is_gpu ? model.gathered_bytes : 0};
  const auto used = [&, own = model.weight_bytes(layers) + model.cache_bytes(layers, 0, kLeastSequences)] {
    return own + holding.added_bytes - holding.host_bytes;
  };
  const cluster::Totals held = model.totals(layers);
  const std::uint64_t block_bytes = std::max<std::uint64_t>(held.kv_bytes, 1) * kKvBlockTokens;
  const std::uint64_t context_bytes = context_blocks(problem) * block_bytes;
  if (used() + context_bytes > holder.memory_bytes)
    spill(model, layers, holder.host, used() + kLeastSequences * context_bytes - holder.memory_bytes,
          holding);
  if (used() >= holder.memory_bytes) return {};
  auto room =
      static_cast<std::uint64_t>(static_cast<double>(holder.memory_bytes - used()) / holder.cache_factor);
  if (held.state_bytes > 0) room = add_sequences(held, holder, context_bytes, room, holding);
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
