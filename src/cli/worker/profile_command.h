#pragma once

#include "cli/program.h"

namespace millrace::cli {

// `millrace-worker profile`, which `millrace profile` starts once it has the model's GGUF.
void add_profile(CLI::App& app);

}  // namespace millrace::cli
