#include "plan/stage_costs.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "cluster/costs.h"

namespace millrace::plan {
namespace {

const std::shared_ptr<const cluster::Profile>& profile_of(const cluster::Machine& machine) {
  if (!machine.profile) {
    throw InputError("the costs of machine '{}' are not known; give --profiles a folder named '{}'",
                     machine.name, machine.type);
  }
  return machine.profile;
}

}  // namespace

StageCosts::StageCosts(const Problem& problem, int machine, LayerRange layers, int billed_slice_tokens)
    : profile_(profile_of(problem.cluster.machine(machine))),
      helix_(cluster::HelixCosts::of(problem.cluster.machine(machine))),
      model_(std::make_shared<cluster::Footprint>(problem.model)),
      host_(problem.cluster.machine(machine).host),
      layers_(layers),
      first_host_layer_(layers.end - holding_of(problem, machine, layers).host_expert_layers),
      time_left_by_cache_(time_left_by_cache(problem.model, layers, host_,
                                             holding_of(problem, machine, layers).expert_cache_bytes)),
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
  if (helix_) return held.work * helix_->layer_s(load.decodes, slices, billed_slice_tokens_);
  double prompt = 0;
  for (const Slice& slice : slices)
    prompt += std::max(slice.tokens, billed_slice_tokens_ * std::min(1.0, slice.tokens));
  double seconds = held.work * layer_seconds(*profile_, load.decodes, prompt) +
                   held.attention * context_seconds(*profile_, load.decode_context, load.prompt_context);
  if (range.end > first_host_layer_) {
    seconds += static_cast<double>(last_experts(*model_, range, range.end - first_host_layer_)) *
               time_left_by_cache_ * host_expert_seconds(host_, model_->arithmetic, load.tokens());
  }
  return seconds;
}

}  // namespace millrace::plan
