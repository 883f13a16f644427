#include "worker/costs.h"

#include <algorithm>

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

double batch_seconds(const cluster::StageCosts& costs, std::span<const engine::BatchEntry> batch) {
  Load load;
  for (const engine::BatchEntry& entry : batch) {
    const bool is_decode = entry.tokens == 1;
    (is_decode ? load.decodes : load.prompt_tokens) += entry.tokens;
    (is_decode ? load.decode_context : load.prompt_context) += 1.0 * entry.tokens * entry.position;
    load.samples += entry.logit_rows;
  }
  return costs.seconds_from(std::ranges::min(batch, {}, &engine::BatchEntry::layer).layer, load);
}

}  // namespace millrace::worker
