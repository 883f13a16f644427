#pragma once

#include <span>

#include "cluster/cluster.h"

namespace millrace::cluster {

// A prefill chunk: the part of a prompt that is in one batch.
struct Slice {
  double tokens = 0;
  double prompt_tokens = 0;  // The length of the whole prompt.
  bool continues = false;    // The chunk is not the prompt's first.
};

// The cost rules for a machine whose profile is one that Helix published. The profile's limits stand in for a
// memory size, and its times are for whole prompts of 250 tokens or more, without context. The rules keep a
// prefill chunk from seeming cheaper because short prompts and context were not measured.
class HelixCosts {
 public:
  // Returns nothing unless the machine has a Helix profile. The result refers to that profile.
  static std::optional<HelixCosts> of(const Machine& machine);

  // Beyond the largest published layer count there is no KV, and the batch limits are those of that count.
  [[nodiscard]] StageLimits limits(int layers) const;
  [[nodiscard]] int batch_tokens(int layers) const;

  // One layer's time. layer_s() is for a given batch, mean_layer_s() for an average batch, and
  // published_layer_s() follows Helix's own rules of execution.
  [[nodiscard]] double layer_s(double decodes, std::span<const Slice> slices,
                               double billed_slice_tokens) const;
  [[nodiscard]] double mean_layer_s(int decodes, const Slice& slice) const;
  [[nodiscard]] double published_layer_s(int decodes, int prompt_tokens) const;

 private:
  explicit HelixCosts(const Profile& profile) : profile_(&profile) {}
  [[nodiscard]] double decode_s(double decodes) const;
  [[nodiscard]] double slice_s(const Slice& slice, double billed_tokens) const;

  const Profile* profile_;
  mutable Curve decode_;  // Made on first use, since most callers want only the limits.
};

}  // namespace millrace::cluster
