#include "plan/costs.h"

#include <map>
#include <tuple>

#include "base/text.h"
#include "cluster/costs.h"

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

Costs::Costs(const Problem& problem)
    : problem_(problem),
      token_bytes_(problem.model.activation_bytes + kTokenBytes),
      tokens_per_decode_(1 + problem.workload.prompt_tokens / problem.workload.output_tokens) {
  std::map<std::tuple<const void*, std::string, std::uint64_t, int, double>, int> known;
  for (int i = 0; i < machines(); ++i) {
    const cluster::Machine& machine = problem.cluster.machine(i);
    const auto [entry, added] =
        known.try_emplace({machine.profile.get(), lower(machine.type), machine.memory_bytes,
                           machine.max_layers.value_or(-1), machine.nic_bytes_per_s.value_or(0)},
                          static_cast<int>(kinds_.size()));
    kind_of_.push_back(entry->second);
    if (!added) continue;
    Kind& kind = kinds_.emplace_back();
    if (machine.profile) tabulate_batches(kind, *machine.profile);
    for (int ends = 0; ends < 4; ++ends) {
      kind.stages[ends].resize(layers() + 2);
      // Counts that leave no room for the ends that it lacks, or that do not span both that it has, stay
      // zero.
      const int most = layers() - (ends == 3 ? 0 : ends == 0 ? 2 : 1);
      for (int count = ends == 3 ? layers() : 1; count <= std::min(most, machine.max_layers.value_or(most));
           ++count) {
        kind.stages[ends][count] = cost_of(kind, i, count, ends);
        if (kind.stages[ends][count].capacity > 0) kind.max_layers = std::max(kind.max_layers, count);
      }
    }
  }
}

void Costs::tabulate_batches(Kind& kind, const cluster::Profile& profile) const {
  const Workload& workload = problem_.workload;
  const cluster::Curve decode = profile.decode.monotone();
  const cluster::Curve head = profile.head.monotone();
  const double whole_prompt_s = profile.prompt.at(workload.prompt_tokens);
  const int largest =
      profile.limits.empty() ? std::clamp(problem_.max_batch, 1, kLargestBatch) : kLargestBatch;
  kind.layer_s.assign(largest + 1, 0);
  for (auto& table : kind.once_s) table.assign(largest + 1, 0);
  for (int decodes = 1; decodes <= largest; ++decodes) {
    const double tokens = decodes * tokens_per_decode_;
    const double slice = tokens - decodes;
    // In Helix's profiles, a slice costs at least its share of the whole prompt.
    kind.layer_s[decodes] =
        profile.limits.empty()
            ? cluster::layer_seconds(profile, decodes, slice, decodes * workload.resident(),
                                     slice * workload.prompt_tokens / 2)
            : decode.at(decodes) +
                  std::max(profile.prompt.at(slice), whole_prompt_s * decodes / workload.output_tokens);
    for (int ends = 0; ends < 4; ++ends) {
      kind.once_s[ends][decodes] =
          profile.batch_overhead_s + profile.copy_s_per_byte * tokens * problem_.model.activation_bytes +
          ((ends & 1) != 0 ? profile.embedding.at(tokens) : 0) + ((ends & 2) != 0 ? head.at(decodes) : 0);
    }
  }
}

StageCost Costs::cost_of(const Kind& kind, int machine, int count, int ends) const {
  const cluster::Machine& holder = problem_.cluster.machine(machine);
  const int begin = (ends & 1) != 0 ? 0 : (ends & 2) != 0 ? layers() - count : 1;
  const double kv_tokens = 1.0 * kKvBlockTokens * kv_blocks(problem_, machine, {begin, begin + count});
  StageCost cost{.layers = count, .layer_s = kind.layer_s.data(), .once_s = kind.once_s[ends].data()};
  if (holder.profile && kv_tokens >= std::max(problem_.context_tokens, 1)) {
    const cluster::Profile& profile = *holder.profile;
    const Workload& workload = problem_.workload;
    cost.kv_requests = std::max(1.0, kKvFill * kv_tokens / workload.resident());
    cost.max_batch = static_cast<double>(kind.layer_s.size() - 1);
    if (!profile.limits.empty())
      cost.max_batch = std::min<double>(cost.max_batch, profile.limits[count - 1].decode_max_tokens);
    const double one_pass_s =
        profile.decode.at(std::max(1.0, profile.decode.empty() ? 1 : profile.decode.points()[0].tokens));
    cost.single_decode_s =
        count * (one_pass_s + profile.context_s_per_token * workload.resident()) + cost.once_s[1];
    cost.single_token_s =
        cost.single_decode_s + count * profile.prompt.at(workload.prompt_tokens) / workload.output_tokens;
    const double batch = std::min(cost.max_batch, cost.kv_requests);
    cost.capacity = batch * tokens_per_decode_ / std::max(cost.seconds(batch), 1e-9);
    if ((ends & 2) != 0) {
      const double prompt_share = workload.prompt_tokens / (workload.prompt_tokens + workload.output_tokens);
      cost.swing = std::min(prompt_share, 0.5) * profile.head.at(batch) / std::max(cost.seconds(batch), 1e-9);
    }
  }
  if (!problem_.capacities.empty()) cost.capacity = listed_capacity(problem_.capacities, holder, count);
  if (holder.nic_bytes_per_s && ends != 3)
    cost.capacity = std::min(cost.capacity, *holder.nic_bytes_per_s / token_bytes_);
  if (cost.capacity == 0) cost.kv_requests = 0;
  return cost;
}

double Costs::best_capacity(int machine, int count) const {
  double best = 0;
  for (const auto& stages : kinds_[kind_of_[machine]].stages) best = std::max(best, stages[count].capacity);
  return best;
}

}  // namespace millrace::plan
