#pragma once

#include "engine/engine.h"
#include "llama/runner.h"

namespace millrace::engine {

// An entry that the last layer has just run.
struct Finished {
  const Entry* entry = nullptr;
  Sequel sequel;
  int slot = 0;
  int first_state = 0;  // Where the runner keeps its tokens' states.
};

// Brings the MTP layer's cache up to the tokens that stand. Then it guesses one token after another, each
// from the layer's own state for the one before.
void guess_with_mtp(llama::Runner& runner, std::span<const Finished> batch, const GuessHandler& choose);

}  // namespace millrace::engine
