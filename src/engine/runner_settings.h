#pragma once

#include "engine/engine.h"
#include "llama/runner.h"

namespace millrace::engine {

// Finds the device and, on a CPU, the kernels. Throws InputError for a bad option.
llama::Settings runner_settings(const model::Shape& shape, const Options& options);

}  // namespace millrace::engine
