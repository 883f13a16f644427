#pragma once

#include "sim/simulate.h"

namespace millrace::tune {

// What a plan would do for agents that hold recorded conversations.
struct AgentForecast {
  // The medians for one agent alone, over the turns after a conversation's first.
  double turn_s = 0;
  double first_token_s = 0;
  // The most agents at once whose median turn takes at most twice as long, up to kMostAgents.
  int agents = 0;
  double too_long_share = 0;  // The share of all turns that are longer than the context, and are left out.

  // The memory tiers, for a conversation of `conversation_tokens`, the mean length of those simulated.
  double conversation_tokens = 0;
  double conversations_in_memory = 0;
  // What a worker stores of one such conversation, with its checkpoints and the copies that it keeps for
  // others.
  double disk_bytes = 0;
};

inline constexpr int kMostAgents = 256;

// Simulates the first turns of a few of the conversations. Throws InputError if none has two turns that fit.
AgentForecast forecast_agents(const plan::Problem& problem, const plan::Plan& plan,
                              const std::vector<sim::Conversation>& conversations, sim::Options options);

Json forecast_to_json(const AgentForecast& forecast);
std::string forecast_to_text(const AgentForecast& forecast);

}  // namespace millrace::tune
