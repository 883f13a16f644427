#include "plan/costs.h"

#include <map>
#include <tuple>

#include "base/text.h"
#include "cluster/helix_costs.h"

namespace millrace::plan {
namespace {

constexpr int kLargestBatch = 1024;
constexpr double kKvFill = 0.95;  // The scheduler keeps a little room for running requests to grow.

double listed_capacity(const Capacities& capacities, const cluster::Machine& machine, int count) {
  const auto rows = capacities.find(lower(machine.type));
  if (rows == capacities.end() || !rows->second.contains(count)) return 0;
  return rows->second.at(count);
}

}  // namespace

Load steady_load(const Workload& workload, int decodes) {
  const double chunk = decodes * workload.prompt_tokens / workload.output_tokens;
  return {.decodes = 1.0 * decodes,
          .prompt_tokens = chunk,
          .samples = 1.0 * decodes,
          .decode_context = decodes * workload.resident(),
          .prompt_context = chunk * workload.prompt_tokens / 2};
}

Costs::Costs(const Problem& problem)
    : problem_(problem),
      tokens_per_decode_(1 + problem.workload.prompt_tokens / problem.workload.output_tokens) {
  for (int cut = 0; cut <= layers(); ++cut)
    token_bytes_.push_back(problem.model.activation_bytes(cut) + kTokenBytes);
  std::map<std::tuple<const void*, std::string, std::uint64_t, int, double, cluster::Host>, int> known;
  for (int i = 0; i < machines(); ++i) {
    const cluster::Machine& machine = problem.cluster.machine(i);
    const auto [entry, added] = known.try_emplace(
        {machine.profile.get(), lower(machine.type), machine.memory_bytes, machine.max_layers.value_or(-1),
         machine.nic_bytes_per_s.value_or(0), machine.host},
        static_cast<int>(kinds_.size()));
    kind_of_.push_back(entry->second);
    if (!added) continue;
    Kind& kind = kinds_.emplace_back();
    if (machine.profile) tabulate_batches(kind, machine);
    tabulate_stages(kind, i);
  }
}

void Costs::tabulate_stages(Kind& kind, int machine) const {
  const cluster::Footprint& model = problem_.model;
  kind.stages.resize(std::max(4, layers() + 1));
  kind.best_capacities.resize(layers() + 1);
  const int most = std::min(layers(), problem_.cluster.machine(machine).max_layers.value_or(layers()));
  for (int count = 1; count <= most; ++count) {
    for (int begin = 0; begin + count <= layers(); ++begin) {
      if (model.is_uniform() && begin > 1) begin = layers() - count;
      const LayerRange range{begin, begin + count};
      if (!model.may_cut(range.begin) || !model.may_cut(range.end)) continue;
      const StageCost cost = cost_of(kind, machine, range);
      if (cost.capacity == 0) continue;
      std::vector<StageCost>& row = kind.stages[row_of(range)];
      row.resize(count);
      row.push_back(cost);
      kind.best_capacities[count] = std::max(kind.best_capacities[count], cost.capacity);
      kind.max_layers = count;
    }
  }
}

void Costs::tabulate_batches(Kind& kind, const cluster::Machine& machine) const {
  const auto helix = cluster::HelixCosts::of(machine);
  cluster::Profile profile = *machine.profile;
  profile.head = profile.head.monotone();
  const int largest = helix ? kLargestBatch : std::clamp(problem_.max_batch, 1, kLargestBatch);
  kind.batches.resize(largest + 1);
  for (auto& table : kind.once_s) table.assign(largest + 1, 0);
  for (int decodes = 1; decodes <= largest; ++decodes) {
    const Load load = steady_load(problem_.workload, decodes);
    if (helix) {
      kind.batches[decodes].layer_s =
          helix->mean_layer_s(decodes, {load.prompt_tokens, problem_.workload.prompt_tokens});
    } else {
      kind.batches[decodes] = batch_cost(machine, problem_.model, load);
    }
    for (int ends = 0; ends < 4; ++ends)
      kind.once_s[ends][decodes] =
          once_seconds(profile, problem_.model, (ends & 1) != 0, (ends & 2) != 0, load);
  }
}

StageCost Costs::cost_of(const Kind& kind, int machine, LayerRange range) const {
  const cluster::Machine& holder = problem_.cluster.machine(machine);
  const int count = range.size();
  const int ends = ends_of(range);
  const Holding holding = holding_of(problem_, machine, range);
  const double kv_tokens = 1.0 * kKvBlockTokens * holding.kv_blocks;
  StageCost cost{.layers = layers_cost(holder, problem_.model, range,
                                       {holding.host_expert_layers, holding.expert_cache_bytes}, range),
                 .batches = kind.batches.data(),
                 .once_s = kind.once_s[ends].data()};
  if (holder.profile && kv_tokens >= std::max(problem_.context_tokens, 1)) {
    const cluster::Profile& profile = *holder.profile;
    const Workload& workload = problem_.workload;
    cost.kv_requests = std::clamp<double>(kKvFill * kv_tokens / workload.resident(), 1,
                                          std::min(holding.sequences, problem_.most_requests));
    cost.max_batch = static_cast<double>(kind.batches.size() - 1);
    if (const auto helix = cluster::HelixCosts::of(holder))
      cost.max_batch = std::min<double>(cost.max_batch, helix->limits(count).decode_max_tokens);
    cluster::BatchCost one_pass =
        batch_cost(holder, problem_.model, {.decodes = 1, .decode_context = workload.resident()});
    // No pass is quicker than the smallest batch that was measured.
    if (!profile.decode.empty())
      one_pass.layer_s = profile.decode.at(std::max(1.0, profile.decode.points()[0].tokens));
    const cluster::BatchCost prompt =
        batch_cost(holder, problem_.model, {.prompt_tokens = workload.prompt_tokens});
    cost.single_decode_s = cost.layers.seconds(one_pass) + cost.once_s[1];
    cost.single_token_s = cost.single_decode_s + cost.layers.seconds(prompt) / workload.output_tokens;
    const double batch = std::min(cost.max_batch, cost.kv_requests);
    cost.capacity = batch * tokens_per_decode_ / std::max(cost.seconds(batch), 1e-9);
    if ((ends & 2) != 0) {
      const double prompt_share = workload.prompt_tokens / (workload.prompt_tokens + workload.output_tokens);
      cost.swing = std::min(prompt_share, 0.5) * profile.head.at(batch) / std::max(cost.seconds(batch), 1e-9);
    }
  }
  if (!problem_.capacities.empty()) cost.capacity = listed_capacity(problem_.capacities, holder, count);
  if (holder.nic_bytes_per_s && ends != 3)
    cost.capacity = std::min(cost.capacity, *holder.nic_bytes_per_s /
                                                std::max(token_bytes_[range.begin], token_bytes_[range.end]));
  if (cost.capacity == 0) cost.kv_requests = 0;
  return cost;
}

}  // namespace millrace::plan
