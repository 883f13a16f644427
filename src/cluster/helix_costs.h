#pragma once

#include <span>

#include "cluster/cluster.h"

namespace millrace::cluster {

// Part of a prompt, in one batch.
struct Slice {
  double tokens = 0;
  double prompt_tokens = 0;  // Of the whole prompt.
  bool continues = false;    // It is not the prompt's first.
};

// The rules for a machine whose profile is one that Helix published. Its limits stand in for a memory size,
// and its times are of whole prompts of 250 tokens or more, without context. No slice may gain by either.
class HelixCosts {
 public:
  // Empty for any other machine. It refers to the machine's profile.
  static std::optional<HelixCosts> of(const Machine& machine);

  // Past the published layer counts there is no KV, and batches are as for the last.
  [[nodiscard]] StageLimits limits(int layers) const;
  [[nodiscard]] int batch_tokens(int layers) const;

  // One layer's time: for a batch; for an average one; and under Helix's own rules of execution.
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
