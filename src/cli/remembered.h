#pragma once

#include <string>
#include <vector>

#include "base/json.h"
#include "cli/program.h"

// A plan file keeps the flags that it was made with, under "settings", so that they need not be typed again.
namespace millrace::cli {

// Returns the flags of kSettings that the command was given. Paths are made absolute, since the plan may be
// used from another folder.
Json settings_of(const CLI::App& command);

// Sets each flag of `names` to the value in the plan file, unless the flag was given on the command line.
void recall_settings(CLI::App& command, const fs::path& plan, const std::vector<std::string>& names);

inline const std::vector<std::string> kSettings = {"model",       "quantize", "context",    "kv-type",
                                                   "activations", "profiles", "capacities", "lengths"};

}  // namespace millrace::cli
