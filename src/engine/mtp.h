#pragma once

#include "engine/engine.h"
#include "llama/runner.h"

namespace millrace::engine {

// An entry that the last layer has just run.
struct Finished {
  const BatchEntry* entry = nullptr;
  Acceptance acceptance;
  int slot = 0;
  // The index of the first of the hidden states that the runner keeps for the entry's tokens.
  int first_state = 0;
};

// Brings the MTP layer's cache up to date with the accepted tokens. Then makes one draft token after another,
// each from the MTP layer's own state for the token before.
void guess_with_mtp(llama::Runner& runner, std::span<const Finished> batch, const GuessHandler& choose);

}  // namespace millrace::engine
