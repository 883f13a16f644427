#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"
#include "base/system.h"
#include "base/text.h"
#include "cli/command.h"
#include "cli/server_flags.h"

namespace millrace::cli {
namespace {

constexpr const char* kKeyVariable = "MILLRACE_API_KEY";
constexpr int kLongestReplyTokens = 32'000;
constexpr int kLongestPromptMs = 1'800'000;
constexpr int kLeastUsefulContext = 32'768;

// What an agent's settings must say about a running server and one of its models.
struct Served {
  std::string url;  // Without /v1.
  std::string model;
  int context = 0;
  bool needs_key = false;

  // Agents keep this much of the context free for a reply.
  [[nodiscard]] int reply_tokens() const { return std::min(kLongestReplyTokens, context / 4); }
};

// Throws unless the model is being served, because its context is not known until the planner has divided the
// workers' memory.
Served ask_server(const bench::ServerAddress& address, const std::string& model) {
  bench::Client client(address);
  const Json cluster = parse_json(
      client.get(model.empty() ? "/cluster" : "/cluster?model=" + percent_encoded(model, false)), "/cluster");
  const std::string name = model.empty() ? cluster.at("model").get<std::string>() : model;
  if (cluster.at("kind") != "language")
    throw InputError("{} is no language model; name one with --model", printable(name));
  if (cluster.at("state") != "serving") {
    throw Error("{} is not being served yet ({}), so its context is not known; try again once it is",
                printable(name), printable(cluster.value("detail", "")));
  }
  return {address.root(), name, cluster.at("context"), !address.api_key.empty() || environment(kKeyVariable)};
}

Json codex_settings(const Served& served) {
  Json provider = {{"name", "Millrace"}, {"base_url", served.url + "/v1"}, {"wire_api", "responses"}};
  if (served.needs_key) provider["env_key"] = kKeyVariable;
  return {{"model", served.model},
          {"model_provider", "millrace"},
          {"model_context_window", served.context},
          {"web_search", "disabled"},
          {"model_providers", {{"millrace", provider}}}};
}

// Values are written as JSON, since TOML accepts JSON's spelling of numbers and strings.
std::string as_toml(const Json& table, const std::string& name = {}) {
  std::string values;
  std::string tables;
  for (const auto& [key, value] : table.items()) {
    if (value.is_object()) tables += as_toml(value, name.empty() ? key : std::format("{}.{}", name, key));
    if (!value.is_object()) values += std::format("{} = {}\n", key, dump_json(value));
  }
  return (name.empty() || values.empty() ? "" : std::format("\n[{}]\n", name)) + values + tables;
}

// Without a token of some kind, Claude Code asks for a login.
Json claude_settings(const Served& served) {
  Json variables = {{"ANTHROPIC_BASE_URL", served.url}, {"ANTHROPIC_MODEL", served.model}};
  if (!served.needs_key) variables["ANTHROPIC_AUTH_TOKEN"] = "none";
  for (const char* family : {"FABLE", "OPUS", "SONNET", "HAIKU"})
    variables[std::format("ANTHROPIC_DEFAULT_{}_MODEL", family)] = served.model;
  variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] = std::to_string(served.context);
  variables["CLAUDE_CODE_MAX_OUTPUT_TOKENS"] = std::to_string(served.reply_tokens());
  variables["API_TIMEOUT_MS"] = variables["CLAUDE_STREAM_IDLE_TIMEOUT_MS"] = std::to_string(kLongestPromptMs);
  return {{"env", variables}};
}

std::string as_exports(const Json& variables, bool needs_key) {
  std::string text;
  for (const auto& [name, value] : variables.items())
    text += std::format("export {}={}\n", name, shell_quoted(value.get<std::string>()));
  return needs_key ? std::format("{}export ANTHROPIC_AUTH_TOKEN=\"${}\"\n", text, kKeyVariable) : text;
}

Json opencode_settings(const Served& served) {
  Json options = {{"baseURL", served.url + "/v1"}};
  if (served.needs_key) options["apiKey"] = std::format("{{env:{}}}", kKeyVariable);
  const Json limit = {{"context", served.context}, {"output", served.reply_tokens()}};
  const Json provider = {{"npm", "@ai-sdk/openai-compatible"},
                         {"options", options},
                         {"models", {{served.model, {{"limit", limit}}}}}};
  return {{"model", "millrace/" + served.model}, {"provider", {{"millrace", provider}}}};
}

void print_settings(const std::string& agent, const Served& served, bool as_json) {
  if (served.context < kLeastUsefulContext)
    log::warning("a context of {} tokens may not hold an agent's own instructions and tools", served.context);
  const Json settings = (agent == "codex"    ? codex_settings
                         : agent == "claude" ? claude_settings
                                             : opencode_settings)(served);
  if (as_json || agent == "opencode") return print(dump_json(settings, 2) + '\n');
  if (agent == "codex") return print("# For ~/.codex/config.toml\n" + as_toml(settings));
  print("# Claude Code's auto mode and web search do not work with this server.\n" +
        as_exports(settings["env"], served.needs_key));
}

const Command kAgentConfig(31, [](CLI::App& app) {
  struct Flags {
    bench::ServerAddress address{.timeout_s = 10};
    std::string agent;
    std::string model;
    bool json = false;
  };
  const auto flags = std::make_shared<Flags>();
  CLI::App& command =
      *app.add_subcommand("agent-config", "Print a coding agent's settings for a running server");
  command.add_option("AGENT", flags->agent, "The agent")
      ->required()
      ->check(CLI::IsMember({"codex", "claude", "opencode"}));
  command.add_option("--model", flags->model,
                     "The model's name or alias (default: the server's first model)");
  add_server_flags(command, flags->address);
  command.add_flag("--json", flags->json, "Print JSON");
  command.footer(
      "The settings never hold the key. If the server needs one, the agent reads "
      "$MILLRACE_API_KEY.\n\nExamples:\n"
      "  millrace agent-config codex > ~/.codex/config.toml\n"
      "  eval \"$(millrace agent-config claude)\" && claude\n"
      "  millrace agent-config opencode > opencode.json");
  command.callback(
      [flags] { print_settings(flags->agent, ask_server(flags->address, flags->model), flags->json); });
});

}  // namespace
}  // namespace millrace::cli
