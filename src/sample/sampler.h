#pragma once

#include <cstdint>
#include <span>

#include "base/logits.h"
#include "sample/params.h"

namespace millrace::sample {

// What sampling needs to know about the sequence at one step.
struct Context {
  int position = 0;  // The position of the token being chosen.
  // The prompt and then the generated tokens. Read only if needs_history().
  std::span<const Token> history;
  int prompt_tokens = 0;
  // Token t is allowed if bit t % 32 of word t / 32 is set (XGrammar's layout). Empty allows every token.
  std::span<const std::uint32_t> allowed;
};

bool needs_history(const Params& params);

// Applies, in this order, the penalties, logit_bias, the mask, temperature, min-p, top-k and top-p, and
// draws. Logprobs are those of the model's own distribution, before any of these. Overwrites `logits`. Tokens
// outside the vocabulary in `history` and logit_bias are skipped. Throws InputError if no token is left to
// choose, or a parameter is not a finite number. It reads the whole row only if the shortlist does not settle
// the choice, which is the same either way.
Choice choose(const Logits& logits, const Params& params, const Context& context);

// Chooses a draft token from a drafter's logits, as a prediction of what choose() will give for the main
// model. Both draw with the same randomness, so that models which nearly agree mostly draw the same token.
// The result's logprob is always set, and may ignore the tokens that are not on the shortlist.
Choice guess(const Logits& logits, Params params, int position);

// The model's own logprob of `token`, and of its likeliest `alternatives`.
Choice score(std::span<const float> logits, Token token, int alternatives);

}  // namespace millrace::sample
