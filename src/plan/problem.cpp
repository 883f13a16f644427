#include "plan/problem.h"

#include <algorithm>
#include <cmath>

#include "base/csv.h"
#include "base/error.h"
#include "base/text.h"
#include "cluster/files.h"
#include "model/shape.h"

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

}  // namespace

cluster::Footprint footprint_of(const model::Shape& shape) {
  const int last = shape.layers - 1;
  // What the last stage loads besides layers includes its own copy of a tied embedding.
  const std::uint64_t head = shape.weight_bytes({last, last + 1}) - shape.layer_bytes[last];
  return {.name = shape.name,
          .layers = shape.layers,
          .layer_bytes = std::ranges::max(shape.layer_bytes),
          .embedding_bytes = shape.embedding_bytes,
          .head_bytes = head,
          .tied_bytes = head - shape.head_bytes,
          .kv_bytes = shape.kv_bytes_per_token_layer(),
          .activation_bytes = 2ULL * shape.width,
          .layer_parameters = static_cast<double>(shape.active_layer_parameters()),
          .active_share = static_cast<double>(shape.active_layer_parameters()) / shape.layer_parameters(),
          .head_parameters = static_cast<double>(shape.head_parameters()),
          .attention_width = shape.heads * shape.head_size};
}

std::int64_t kv_blocks(const Problem& problem, int machine, LayerRange layers) {
  const cluster::Machine& holder = problem.cluster.machine(machine);
  if (layers.empty()) return 0;
  if (holder.profile && !holder.profile->limits.empty()) {
    const auto& limits = holder.profile->limits;
    return layers.size() <= std::ssize(limits) ? limits[layers.size() - 1].kv_blocks : 0;
  }
  const std::uint64_t weights = problem.model.weight_bytes(layers);
  if (weights >= holder.memory_bytes) return 0;
  const std::uint64_t block_bytes =
      std::max<std::uint64_t>(problem.model.kv_bytes, 1) * kKvBlockTokens * layers.size();
  return static_cast<std::int64_t>(
      std::min<std::uint64_t>((holder.memory_bytes - weights) / block_bytes, kMaxKvBlocks));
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
