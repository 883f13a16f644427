#include <map>

#include "cli/command.h"
#include "cli/forward.h"

namespace millrace::cli {
namespace {

std::multimap<int, void (*)(CLI::App&)>& commands() {
  static std::multimap<int, void (*)(CLI::App&)> by_rank;
  return by_rank;
}

}  // namespace

Command::Command(int rank, void (*add)(CLI::App&)) { commands().emplace(rank, add); }

}  // namespace millrace::cli

int main(int argc, char** argv) {
  CLI::App app("Serve one language model across unequal machines, and harvest their idle time.", "millrace");
  app.require_subcommand(1);
  for (const auto& [rank, add] : millrace::cli::commands()) add(app);
  millrace::cli::run_forwarded(argc, argv);
  return millrace::cli::run(app, argc, argv);
}
