#include "cli/forward.h"

#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <map>

#include "base/error.h"
#include "base/system.h"

namespace millrace::cli {
namespace {

// For each forwarded subcommand, the program to run and its leading arguments.
std::map<std::string, std::vector<std::string>> forwarded;

}  // namespace

void forward(CLI::App& app, const std::string& name, const std::string& description,
             const std::string& program, const std::vector<std::string>& leading) {
  app.add_subcommand(name, description);
  forwarded[name] = leading;
  forwarded[name].insert(forwarded[name].begin(), program);
}

void run_forwarded(int argc, char** argv) {
  if (argc < 2 || !forwarded.contains(argv[1])) return;
  std::vector<std::string>& words = forwarded[argv[1]];
  try {
    words[0] = sibling_program(words[0]);
    std::vector<char*> arguments;
    arguments.reserve(words.size() + argc);
    for (std::string& word : words) arguments.push_back(word.data());
    arguments.insert(arguments.end(), argv + 2, argv + argc + 1);
    execv(arguments[0], arguments.data());
    throw Error("cannot start {}: {}", words[0], std::strerror(errno));
  } catch (const Error& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    std::exit(1);
  }
}

}  // namespace millrace::cli
