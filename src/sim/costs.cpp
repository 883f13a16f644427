#include "sim/costs.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/error.h"
#include "cluster/costs.h"

namespace millrace::sim {
namespace {

const std::shared_ptr<const cluster::Profile>& profile_of(const cluster::Machine& machine) {
  if (!machine.profile) {
    throw InputError("the costs of machine '{}' are not known; give --profiles a folder named '{}'",
                     machine.name, machine.type);
  }
  return machine.profile;
}

}  // namespace

StageCosts::StageCosts(const plan::Problem& problem, int machine, LayerRange layers, int billed_slice_tokens)
    : profile_(profile_of(problem.cluster.machine(machine))),
      decode_(profile_->decode.monotone()),
      model_(std::make_shared<cluster::Footprint>(problem.model)),
      host_(problem.cluster.machine(machine).host),
      layers_(layers),
      first_host_layer_(layers.end - plan::holding_of(problem, machine, layers).host_expert_layers),
      last_(layers.end == problem.model.layers),
      copy_s_(profile_->copy_s_per_byte * static_cast<double>(problem.model.activation_bytes())),
      billed_slice_tokens_(billed_slice_tokens) {}

double StageCosts::seconds(const schedule::Load& load) const {
  const Slice slice{load.prompt_tokens, load.prompt_tokens, true};
  return layers_s(layers_, load, std::span(&slice, load.prompt_tokens > 0 ? 1 : 0)) + once_s(load);
}

double StageCosts::once_s(const schedule::Load& load) const {
  double seconds = profile_->batch_overhead_s + copy_s_ * load.tokens();
  if (layers_.begin == 0) seconds += profile_->embedding.at(load.tokens());
  if (last_) seconds += profile_->head.at(load.samples);
  return seconds;
}

double StageCosts::layers_s(LayerRange range, const schedule::Load& load,
                            std::span<const Slice> slices) const {
  const cluster::Totals held = model_->totals(range);
  if (!profile_->limits.empty()) return held.work * helix_layer_s(load, slices);
  double prompt = 0;
  for (const Slice& slice : slices)
    prompt += std::max(slice.tokens, billed_slice_tokens_ * std::min(1.0, slice.tokens));
  double seconds = held.work * layer_seconds(*profile_, load.decodes, prompt) +
                   held.attention * context_seconds(*profile_, load.decode_context, load.prompt_context);
  if (range.end > first_host_layer_) {
    seconds += static_cast<double>(last_experts(*model_, range, range.end - first_host_layer_)) *
               host_expert_seconds(host_, model_->arithmetic, load.tokens());
  }
  return seconds;
}

// Helix's profiles measure whole prompts of 250 tokens or more, and ignore context. These rules keep a slice
// from gaining by either.
double StageCosts::helix_layer_s(const schedule::Load& load, std::span<const Slice> slices) const {
  const cluster::Curve& prompt = profile_->prompt;
  double seconds = 0;
  double attending = load.decodes;
  for (const Slice& slice : slices) {
    const double billed = std::max(slice.tokens, billed_slice_tokens_ * std::min(1.0, slice.tokens));
    seconds +=
        std::max(prompt.at(billed), slice.tokens * prompt.at(slice.prompt_tokens) / slice.prompt_tokens);
    attending += slice.continues ? 1 : 0;
  }
  return load.decodes > 0 ? seconds + decode_.at(std::max(2.0, attending)) : std::max(seconds, decode_.at(2));
}

double draw_slowness(double jitter, Random& random) {
  const double radius = std::sqrt(-2 * std::log1p(-random.uniform()));
  const double normal = radius * std::cos(2 * std::numbers::pi * random.uniform());
  const double variance = std::log1p(jitter * jitter);
  return std::exp(std::sqrt(variance) * normal - variance / 2);
}

}  // namespace millrace::sim
