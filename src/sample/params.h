#pragma once

#include <cstdint>
#include <vector>

#include "base/types.h"

namespace millrace::sample {

struct Bias {
  Token token = 0;
  float bias = 0;
};

// Randomness is keyed by `seed` and the token's position, so any worker can continue any request.
struct Params {
  float temperature = 1;  // 0 is greedy.
  float top_p = 1;
  int top_k = 0;  // 0 turns top-k off.
  float min_p = 0;
  float presence_penalty = 0;    // Applies to generated tokens only.
  float frequency_penalty = 0;   // Applies to generated tokens only.
  float repetition_penalty = 1;  // Applies to both the prompt's tokens and generated tokens.
  std::uint64_t seed = 0;
  std::vector<Bias> logit_bias;
  int logprobs = -1;  // How many alternatives to report beside the choice's own logprob; -1 reports nothing.
};

struct Logprob {
  Token token = 0;
  float logprob = 0;
};

struct Choice {
  Token token = 0;
  float logprob = 0;  // Only if Params::logprobs >= 0.
  std::vector<Logprob> alternatives;
};

}  // namespace millrace::sample
