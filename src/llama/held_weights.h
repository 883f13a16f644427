#pragma once

#include <ggml-cpp.h>

#include <vector>

#include "llama/runner.h"
#include "llama/weight_uses.h"

namespace millrace::llama {

// Gives memory and values to the weights of the settings' layers, each in the layout that is fastest for
// `uses`. The buffers must outlive every graph. Throws Error if memory is short.
std::vector<ggml_backend_buffer_ptr> load_weights(const WeightlessModel& model, const GraphTraits& traits,
                                                  const WeightUses& uses, const Settings& settings,
                                                  const ReadWeight& read);

}  // namespace millrace::llama
