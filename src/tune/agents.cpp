#include "tune/agents.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/units.h"
#include "plan/groups.h"

namespace millrace::tune {
namespace {

constexpr std::size_t kSampledConversations = 8;
constexpr std::size_t kSampledTurns = 12;
constexpr double kMostSlowing = 2;
constexpr double kUntilTheEndS = 1e7;

bool fits(const sim::Turn& turn, int context) {
  return turn.lengths.prompt_tokens + turn.lengths.output_tokens <= context;
}

// Runs of turns from conversations throughout the list. Each run comes from the middle of what fits the
// context.
std::vector<sim::Conversation> sample_of(const std::vector<sim::Conversation>& conversations, int context) {
  std::vector<sim::Conversation> runs;
  for (const sim::Conversation& all : conversations) {
    const std::span turns(
        all.begin(), std::ranges::find_if_not(all, [&](const auto& turn) { return fits(turn, context); }));
    if (turns.size() < 2) continue;
    const std::size_t count = std::min(turns.size(), kSampledTurns);
    const auto run = turns.subspan((turns.size() - count) / 2, count);
    runs.emplace_back(run.begin(), run.end()).front().kept_tokens = 0;
  }
  if (runs.empty())
    throw InputError("no conversation has two turns that fit the context of {} tokens", context);
  std::vector<sim::Conversation> sample(std::min(runs.size(), kSampledConversations));
  for (std::size_t i = 0; i < sample.size(); ++i) sample[i] = runs[i * runs.size() / sample.size()];
  return sample;
}

// The tokens whose KV the plan's machines hold at once, in all layers.
double tokens_in_memory(const plan::Problem& problem, const plan::Plan& plan) {
  std::vector<double> by_layer(problem.model.layers);
  const plan::Plan stages = plan::leaders_only(plan);
  for (const plan::Node& node : stages.nodes) {
    for (int layer = node.layers.begin; layer < node.layers.end; ++layer)
      by_layer[layer] += static_cast<double>(node.kv_blocks) * kKvBlockTokens;
  }
  return std::ranges::min(by_layer);
}

}  // namespace

AgentForecast forecast_agents(const plan::Problem& problem, const plan::Plan& plan,
                              const std::vector<sim::Conversation>& conversations, sim::Options options) {
  const std::vector<sim::Conversation> sample = sample_of(conversations, problem.context_tokens);
  options.warmup_s = 0;
  options.duration_s = kUntilTheEndS;
  const auto simulate = [&](int agents) {
    options.replay = {.agents = agents, .starts_warm = true};
    for (std::size_t i = 0; i < std::max<std::size_t>(agents, sample.size()); ++i)
      options.replay.conversations.push_back(sample[i % sample.size()]);
    return sim::simulate(problem, plan, options);
  };
  const sim::Result alone = simulate(1);
  AgentForecast forecast{alone.turn_s.percentiles[50], alone.turn_ttft_s.percentiles[50], 1};

  // The number of agents doubles until it is too many, and the gap is then halved until it is small.
  for (int too_many = 2 * kMostAgents;
       forecast.agents < kMostAgents && too_many - forecast.agents > 1 + forecast.agents / 8;) {
    const int agents = std::min(2 * forecast.agents, (forecast.agents + too_many) / 2);
    (simulate(agents).turn_s.percentiles[50] <= kMostSlowing * forecast.turn_s ? forecast.agents : too_many) =
        agents;
  }

  const auto count = static_cast<double>(sample.size());
  for (const sim::Conversation& turns : sample)
    forecast.conversation_tokens += turns.back().lengths.prompt_tokens / count;
  forecast.conversations_in_memory = tokens_in_memory(problem, plan) / forecast.conversation_tokens;
  const double copies = alone.stages.size() > 1 ? 2 : 1;
  for (const sim::StageResult& stage : alone.stages)
    forecast.disk_bytes = std::max(forecast.disk_bytes, copies * stage.stored_bytes / count);
  const auto turns = static_cast<double>(sim::Replay{conversations}.turns());
  for (const sim::Conversation& all : conversations) {
    for (const sim::Turn& turn : all)
      forecast.too_long_share += fits(turn, problem.context_tokens) ? 0 : 1 / turns;
  }
  return forecast;
}

Json forecast_to_json(const AgentForecast& forecast) {
  return {{"turn_s", forecast.turn_s},
          {"first_token_s", forecast.first_token_s},
          {"agents", forecast.agents},
          {"too_long_share", forecast.too_long_share},
          {"conversation_tokens", forecast.conversation_tokens},
          {"conversations_in_memory", forecast.conversations_in_memory},
          {"disk_bytes_per_conversation", forecast.disk_bytes}};
}

std::string forecast_to_text(const AgentForecast& forecast) {
  std::string text = std::format(
      "Agents      one agent's median turn takes {}, with its first token after {}\n"
      "            {}{} at once get their turns in at most twice that time\n"
      "Tiers       memory holds {:.1f} conversations of {:.0f} tokens; on disk each takes up to {} of a "
      "worker,\n"
      "            so these agents need --kv-disk {} or more\n",
      format_seconds(forecast.turn_s), format_seconds(forecast.first_token_s), forecast.agents,
      forecast.agents >= kMostAgents ? " or more" : "", forecast.conversations_in_memory,
      forecast.conversation_tokens, format_bytes(forecast.disk_bytes),
      std::format("{:.0f}GB", std::ceil(forecast.agents * forecast.disk_bytes / 1e9)));
  if (forecast.too_long_share > 0)
    text += std::format("            {:.0f}% of the turns are longer than the context, and are left out\n",
                        100 * forecast.too_long_share);
  return text;
}

}  // namespace millrace::tune
