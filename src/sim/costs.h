#pragma once

#include <memory>
#include <span>

#include "base/random.h"
#include "plan/problem.h"
#include "schedule/topology.h"

namespace millrace::sim {

struct Slice {
  double tokens = 0;
  double prompt_tokens = 0;  // Of the whole prompt.
  bool continues = false;    // It is not the prompt's first.
};

// How long one machine takes to run a range of layers. docs/simulation.md states the rules.
class StageCosts {
 public:
  // No slice costs less than one of `billed_slice_tokens`. Throws InputError if the machine has no profile.
  StageCosts(const plan::Problem& problem, int machine, LayerRange layers, int billed_slice_tokens = 0);

  // A run through all the layers, as the scheduler expects it: the prompt tokens are one slice.
  [[nodiscard]] double seconds(const schedule::Load& load) const;

  // The two parts of a run: some of its layers, and what is paid once.
  [[nodiscard]] double layers_s(LayerRange range, const schedule::Load& load,
                                std::span<const Slice> slices) const;
  [[nodiscard]] double once_s(const schedule::Load& load) const;

 private:
  [[nodiscard]] double helix_layer_s(const schedule::Load& load, std::span<const Slice> slices) const;

  std::shared_ptr<const cluster::Profile> profile_;
  cluster::Curve decode_;  // Monotone.
  std::shared_ptr<const cluster::Footprint> model_;
  cluster::Host host_;
  LayerRange layers_;
  int first_host_layer_;
  bool last_;
  double copy_s_;  // For each token.
  double billed_slice_tokens_;
};

// What one run takes, as a multiple of its mean: log-normal, with a standard deviation of `jitter`.
double draw_slowness(double jitter, Random& random);

}  // namespace millrace::sim
