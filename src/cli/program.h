#pragma once

#include <CLI/CLI.hpp>

#include <string_view>

namespace millrace::cli {

// Parses the arguments, runs the chosen callback and turns its exceptions into a message and an exit status:
// 0 done, 1 failed, 2 bad usage or input. A callback that needs another status throws CLI::RuntimeError.
int run(CLI::App& app, int argc, char** argv);

// Writes to standard output and flushes.
void print(std::string_view text);

}  // namespace millrace::cli
