#pragma once

#include <string>
#include <vector>

#include "cli/program.h"

namespace millrace::cli {

// Adds a subcommand that replaces this process with a sibling program, given `leading` and then the user's
// arguments untouched.
void forward(CLI::App& app, const std::string& name, const std::string& description,
             const std::string& program, const std::vector<std::string>& leading = {});

// Called before parsing, which would otherwise interpret `--` and `--help`. Returns only if argv[1] is not a
// forwarded subcommand.
void run_forwarded(int argc, char** argv);

}  // namespace millrace::cli
