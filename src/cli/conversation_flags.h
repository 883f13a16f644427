#pragma once

#include "base/units.h"
#include "cli/program.h"
#include "sim/agents.h"

namespace millrace::cli {

// The flags with which `bench`, `simulate` and `plan` name recorded conversations.
struct ConversationFlags {
  // Returns the --conversations option, so that other loads can exclude it.
  CLI::Option* add_to(CLI::App& command) {
    CLI::Option* option = command.add_option(
        "--conversations", path,
        "A CSV of agents' turns: conversation, pause_s, prompt_tokens, kept_tokens, output_tokens");
    command.add_option("--scale", scale, "Divide their lengths by this")
        ->check(CLI::Range(1.0, 1e6))
        ->needs(option);
    command.add_option("--max-pause", max_pause, "Shorten their longer pauses to this")
        ->type_name("TIME")
        ->needs(option);
    return option;
  }

  // Empty without --conversations. Throws InputError.
  [[nodiscard]] std::vector<sim::Conversation> read() const {
    if (path.empty()) return {};
    std::vector<sim::Conversation> conversations = sim::read_conversations(path, scale);
    if (max_pause.empty()) return conversations;
    const double longest_s = parse_seconds(max_pause, "--max-pause");
    for (sim::Conversation& conversation : conversations) {
      for (sim::Turn& turn : conversation) turn.pause_s = std::min(turn.pause_s, longest_s);
    }
    return conversations;
  }

  fs::path path;
  double scale = 1;
  std::string max_pause;
};

}  // namespace millrace::cli
