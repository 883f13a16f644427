#pragma once

#include <memory>
#include <span>

#include "cluster/helix_costs.h"
#include "plan/problem.h"
#include "schedule/topology.h"

namespace millrace::plan {

using cluster::Slice;

// How long one machine takes to run a range of layers. docs/simulation.md states the rules.
class StageCosts {
 public:
  // No prefill chunk costs less than one of `billed_slice_tokens`. Throws InputError if the machine has no
  // profile.
  StageCosts(const Problem& problem, int machine, LayerRange layers, int billed_slice_tokens = 0);

  // The time of a run through all the layers, as the scheduler expects it: the prompt tokens are one chunk.
  [[nodiscard]] double seconds(const schedule::Load& load) const;

  // The two parts of a run's time: layers_s() for some of its layers, and once_s() for what is paid once.
  [[nodiscard]] double layers_s(LayerRange range, const schedule::Load& load,
                                std::span<const Slice> slices) const;
  [[nodiscard]] double once_s(const schedule::Load& load) const;

 private:
  std::shared_ptr<const cluster::Profile> profile_;
  std::optional<cluster::HelixCosts> helix_;
  std::shared_ptr<const cluster::Footprint> model_;
  cluster::Host host_;
  LayerRange layers_;
  int first_host_layer_;
  double time_left_by_cache_;
  bool last_;
  double copy_s_;  // The seconds to copy one token's activations.
  double billed_slice_tokens_;
};

}  // namespace millrace::plan
