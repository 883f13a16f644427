#pragma once

#include <string>
#include <vector>

#include "base/json.h"
#include "cli/program.h"

// A plan file keeps the flags that it was made with, under "settings", so that they need not be typed again.
namespace millrace::cli {

// Those that were given. Files are named in full, since the plan may be used from another folder.
Json settings_of(const CLI::App& command);

// Gives the command each remembered flag of `names` that its own line lacks.
void recall_settings(CLI::App& command, const fs::path& plan, const std::vector<std::string>& names);

inline const std::vector<std::string> kSettings = {"model",       "quantize", "context",    "kv-type",
                                                   "activations", "profiles", "capacities", "lengths"};

}  // namespace millrace::cli
