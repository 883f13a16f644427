#pragma once

#include <cmath>

#include "cluster/profile.h"

namespace millrace::cluster {

// One layer's time for a batch, on a measured or catalogue profile. Both curves include reading the weights,
// which a mixed batch does once. A context is the cached tokens attended to, summed over the batch's tokens.
inline double layer_seconds(const Profile& profile, double decodes, double prompt_tokens,
                            double decode_context, double prompt_context) {
  const double tokens = decodes + prompt_tokens;
  if (tokens <= 0) return 0;
  return std::lerp(profile.decode.at(tokens), profile.prompt.at(tokens), prompt_tokens / tokens) +
         profile.context_s_per_token * decode_context + profile.prompt_context_s * prompt_context;
}

}  // namespace millrace::cluster
