#include "cluster/stage_costs.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "cluster/costs.h"

namespace millrace::cluster {

BatchCost batch_cost(const Machine& machine, const Footprint& model, const Load& load) {
  const Profile& profile = *machine.profile;
  const double tokens = load.tokens();
  if (tokens <= 0) return {};
  // Both curves include reading the weights, which a mixed batch does once.
  return {std::lerp(profile.decode.at(tokens), profile.prompt.at(tokens), load.prompt_tokens / tokens),
          profile.context_s_per_token * load.decode_context + profile.prompt_context_s * load.prompt_context,
          machine.host.bytes_per_s > 0 ? host_expert_seconds(machine.host, model.arithmetic, tokens) : 0};
}

LayersCost layers_cost(const Machine& machine, const Footprint& model, LayerRange held,
                       const ExpertPlacement& experts, LayerRange run) {
  const Totals totals = model.totals(run);
  const int host_layers = std::max(0, run.end - (held.end - experts.host_layers));
  return {totals.work, totals.attention,
          static_cast<double>(last_experts(model, run, host_layers)) *
              time_left_by_cache(model, held, machine.host, experts.cache_bytes)};
}

double once_seconds(const Profile& profile, const Footprint& model, bool is_first, bool is_last,
                    const Load& load) {
  return profile.batch_overhead_s +
         profile.copy_s_per_byte * static_cast<double>(model.activation_bytes()) * load.tokens() +
         (is_first ? profile.embedding.at(load.tokens()) : 0) + (is_last ? profile.head.at(load.samples) : 0);
}

StageCosts::StageCosts(Machine machine, const Footprint& model, LayerRange layers, ExpertPlacement experts,
                       int billed_slice_tokens)
    : machine_(std::move(machine)),
      helix_(HelixCosts::of(machine_)),
      model_(std::make_shared<Footprint>(model)),
      layers_(layers),
      experts_(experts),
      billed_slice_tokens_(billed_slice_tokens) {
  if (!machine_.profile) {
    throw InputError("the costs of machine '{}' are not known; give --profiles a folder named '{}'",
                     machine_.name, machine_.type);
  }
}

double StageCosts::seconds_from(int layer, const Load& load) const {
  const Slice slice{load.prompt_tokens, load.prompt_tokens, true};
  return layers_s({layer, layers_.end}, load, std::span(&slice, load.prompt_tokens > 0 ? 1 : 0)) +
         once_s(load);
}

double StageCosts::once_s(const Load& load) const {
  return once_seconds(*machine_.profile, *model_, layers_.begin == 0, layers_.end == model_->layers, load);
}

double StageCosts::layers_s(LayerRange range, const Load& load, std::span<const Slice> slices) const {
  const LayersCost layers = layers_cost(machine_, *model_, layers_, experts_, range);
  if (helix_) return layers.work * helix_->layer_s(load.decodes, slices, billed_slice_tokens_);
  Load billed = load;
  billed.prompt_tokens = 0;
  for (const Slice& slice : slices)
    billed.prompt_tokens += std::max(slice.tokens, billed_slice_tokens_ * std::min(1.0, slice.tokens));
  return layers.seconds(batch_cost(machine_, *model_, billed));
}

}  // namespace millrace::cluster
