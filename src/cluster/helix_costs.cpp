#include "cluster/helix_costs.h"

#include <algorithm>

namespace millrace::cluster {

std::optional<HelixCosts> HelixCosts::of(const Machine& machine) {
  if (!machine.profile || machine.profile->limits.empty()) return std::nullopt;
  return HelixCosts(*machine.profile);
}

StageLimits HelixCosts::limits(int layers) const {
  if (layers <= std::ssize(profile_->limits)) return profile_->limits[layers - 1];
  StageLimits last = profile_->limits.back();
  last.kv_blocks = 0;
  return last;
}

int HelixCosts::batch_tokens(int layers) const {
  constexpr int kPromptTokens = 2048;
  return kPromptTokens * limits(layers).prompt_max_requests;
}

double HelixCosts::decode_s(double decodes) const {
  if (decode_.empty()) decode_ = profile_->decode.monotone();
  return decode_.at(decodes);
}

double HelixCosts::slice_s(const Slice& slice, double billed_tokens) const {
  const Curve& prompt = profile_->prompt;
  if (slice.tokens <= 0) return 0;
  return std::max(prompt.at(std::max(slice.tokens, billed_tokens * std::min(1.0, slice.tokens))),
                  slice.tokens * prompt.at(slice.prompt_tokens) / slice.prompt_tokens);
}

double HelixCosts::layer_s(double decodes, std::span<const Slice> slices, double billed_slice_tokens) const {
  double seconds = 0;
  double attending = decodes;
  for (const Slice& slice : slices) {
    seconds += slice_s(slice, billed_slice_tokens);
    attending += slice.continues ? 1 : 0;
  }
  return decodes > 0 ? seconds + decode_s(std::max(2.0, attending)) : std::max(seconds, decode_s(2));
}

double HelixCosts::mean_layer_s(int decodes, const Slice& slice) const {
  return decode_s(decodes) + slice_s(slice, 0);
}

double HelixCosts::published_layer_s(int decodes, int prompt_tokens) const {
  return profile_->prompt.at(prompt_tokens) + profile_->decode.at(decodes) * (decodes == 1 ? 2 : 1);
}

}  // namespace millrace::cluster
