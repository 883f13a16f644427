#pragma once

#include "cli/program.h"

namespace millrace::cli {

// Each file in commands/ defines one of these at namespace scope. `add` declares the subcommand, its flags
// and its callback; `rank` is its place in the help.
struct Command {
  Command(int rank, void (*add)(CLI::App& millrace));
};

}  // namespace millrace::cli
