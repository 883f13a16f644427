#pragma once

#include <memory>
#include <span>

#include "base/load.h"
#include "cluster/helix_costs.h"

// How long a stage takes for a run. The planner, the simulator, the scheduler and the worker all ask here.
// docs/simulation.md states the rules.
namespace millrace::cluster {

// A run's time in some layers is the sum of three products. These are their factors that depend on the run,
struct BatchCost {
  double layer_s = 0;
  double context_s = 0;
  double host_expert_s = 0;
};

// and these are the factors that depend on the layers. Keeping them apart lets a search tabulate both.
struct LayersCost {
  double work = 0;               // As in Totals.
  double attention = 0;          // As in Totals.
  double host_expert_bytes = 0;  // The experts that are read from main memory, less what a GPU caches.

  [[nodiscard]] double seconds(const BatchCost& batch) const {
    return work * batch.layer_s + attention * batch.context_s + host_expert_bytes * batch.host_expert_s;
  }
};

// Where a GPU's stage keeps its experts.
struct ExpertPlacement {
  int host_layers = 0;  // So many of the last layers have theirs in main memory.
  std::uint64_t cache_bytes = 0;
};

// The machine must have a profile.
BatchCost batch_cost(const Machine& machine, const Footprint& model, const Load& load);
// The cost of the layers `run`, which are some or all of a stage's `held` layers.
LayersCost layers_cost(const Machine& machine, const Footprint& model, LayerRange held,
                       const ExpertPlacement& experts, LayerRange run);
// The part of a run's time that is paid once, by a stage that may hold the model's first or last layer.
double once_seconds(const Profile& profile, const Footprint& model, bool is_first, bool is_last,
                    const Load& load);

// The costs of one machine that holds one range of layers.
class StageCosts {
 public:
  // No prefill chunk costs less than one of `billed_slice_tokens`. Throws InputError if the machine has no
  // profile.
  StageCosts(Machine machine, const Footprint& model, LayerRange layers, ExpertPlacement experts = {},
             int billed_slice_tokens = 0);

  // The time of a run through all the layers, as the scheduler expects it: the prompt tokens are one chunk.
  [[nodiscard]] double seconds(const Load& load) const { return seconds_from(layers_.begin, load); }
  // The same for a run that enters the stage at a later layer.
  [[nodiscard]] double seconds_from(int layer, const Load& load) const;

  // The two parts of a run's time: layers_s() for some of its layers, and once_s() for what is paid once.
  [[nodiscard]] double layers_s(LayerRange range, const Load& load, std::span<const Slice> slices) const;
  [[nodiscard]] double once_s(const Load& load) const;

 private:
  Machine machine_;
  std::optional<HelixCosts> helix_;
  std::shared_ptr<const Footprint> model_;
  LayerRange layers_;
  ExpertPlacement experts_;
  double billed_slice_tokens_;
};

}  // namespace millrace::cluster
