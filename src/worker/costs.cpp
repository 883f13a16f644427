#include "worker/costs.h"

#include <algorithm>

#include "cluster/costs.h"

namespace millrace::worker {
namespace {

cluster::Curve curve_of(const std::vector<engine::Timing>& timings) {
  std::vector<cluster::Curve::Point> points;
  points.reserve(timings.size());
  for (const auto& [tokens, seconds] : timings) points.push_back({static_cast<double>(tokens), seconds});
  return cluster::Curve(std::move(points));
}

}  // namespace

cluster::Profile profile_of(const engine::Costs& costs) {
  return {.decode = curve_of(costs.decode),
          .prompt = curve_of(costs.prompt),
          .context_s_per_token = costs.decode_context_s,
          .prompt_context_s = costs.prompt_context_s,
          .head = curve_of(costs.head),
          .jitter = std::min(costs.jitter, cluster::kMaxJitter)};
}

double batch_seconds(const Costs& costs, LayerRange layers, int host_expert_layers,
                     std::uint64_t expert_cache_bytes, std::span<const engine::BatchEntry> batch) {
  double decodes = 0;
  double prompt_tokens = 0;
  double decode_context = 0;
  double prompt_context = 0;
  double samples = 0;
  int first_layer = layers.end;
  for (const engine::BatchEntry& entry : batch) {
    (entry.tokens == 1 ? decodes : prompt_tokens) += entry.tokens;
    (entry.tokens == 1 ? decode_context : prompt_context) +=
        static_cast<double>(entry.tokens) * entry.position;
    samples += entry.logit_rows;
    first_layer = std::min(first_layer, entry.layer);
  }
  const cluster::Profile& profile = costs.profile;
  const LayerRange run{std::max(first_layer, layers.begin), layers.end};
  const cluster::Totals held = costs.model.totals(run);
  return profile.batch_overhead_s + held.work * layer_seconds(profile, decodes, prompt_tokens) +
         held.attention * context_seconds(profile, decode_context, prompt_context) +
         static_cast<double>(last_experts(costs.model, run, host_expert_layers)) *
             time_left_by_cache(costs.model, layers, costs.host, expert_cache_bytes) *
             host_expert_seconds(costs.host, costs.model.arithmetic, decodes + prompt_tokens) +
         (first_layer == 0 ? profile.embedding.at(decodes + prompt_tokens) : 0) +
         (layers.end == costs.model.layers ? profile.head.at(samples) : 0);
}

}  // namespace millrace::worker
