#include <nlohmann/json.hpp>

#include <random>

#include "base/units.h"
#include "bench/load.h"
#include "cli/command.h"
#include "cli/conversation_flags.h"
#include "cli/server_flags.h"

namespace millrace::cli {
namespace {

struct BenchFlags {
  bench::ServerAddress address;
  bench::Load load{.concurrency = 0, .requests = 0, .seed = std::random_device()()};
  std::string lengths_csv;
  ConversationFlags conversations;
  std::string timeout = "600s";
  bool json = false;
};

void run_bench(BenchFlags flags) {
  bench::Load& load = flags.load;
  if (!flags.lengths_csv.empty()) load.lengths = sim::read_lengths(flags.lengths_csv);
  load.replay = {flags.conversations.read(), load.concurrency};
  load.concurrency = std::max(1, load.concurrency);
  if (load.requests == 0) load.requests = std::max(16, 4 * load.concurrency);
  flags.address.timeout_s = parse_seconds(flags.timeout, "--timeout");
  bench::Client client(flags.address);
  const bench::Measurement measurement = bench::run_load(client, load);
  print(flags.json ? dump_json(bench::summary_json(measurement), 2) + "\n"
                   : bench::summary_text(measurement));
  if (measurement.completed == 0) throw CLI::RuntimeError(1);
}

const Command kBench(45, [](CLI::App& app) {
  const auto flags = std::make_shared<BenchFlags>();
  bench::Load& load = flags->load;
  const CLI::Range count(1, 10'000'000);
  CLI::App& command = *app.add_subcommand("bench", "Load any OpenAI server, and measure its speed");
  add_server_flags(command, flags->address);
  command.add_option("--model", load.model,
                     "The model to ask for (default: the first that the server lists)");
  auto* concurrency =
      command
          .add_option("--concurrency", load.concurrency,
                      "Keep this many requests open (default 1), or conversations going (default: all)")
          ->check(CLI::Range(1, 100'000));
  command
      .add_option("--rate", load.requests_per_s, "Send this many requests a second instead, at random times")
      ->check(CLI::Range(1e-3, 1e6))
      ->excludes(concurrency);
  command.add_option("--requests", load.requests, "How many in all (default: 4 a stream, at least 16)")
      ->check(count);
  auto* prompt =
      command
          .add_option("--prompt-tokens", load.lengths[0].prompt_tokens, "Tokens in each prompt (default 64)")
          ->check(count);
  auto* output =
      command
          .add_option("--output-tokens", load.lengths[0].output_tokens, "Tokens in each reply (default 64)")
          ->check(count);
  command
      .add_option("--lengths", flags->lengths_csv, "A CSV of input_tokens and output_tokens, a row a request")
      ->excludes(prompt, output);
  flags->conversations.add_to(command)
      ->excludes(prompt, output)
      ->excludes("--lengths", "--rate", "--requests");
  command.add_flag("--chat", load.chat, "Send words to the chat route, for a server that takes no token ids");
  command.add_option("--temperature", load.temperature, "For sampling (default 0)")
      ->check(CLI::Range(0.0, 2.0));
  command.add_option("--top-p", load.top_p, "For sampling (default 1)")->check(CLI::Range(0.0, 1.0));
  command.add_option("--top-k", load.top_k, "For sampling (default: none)")->check(count);
  command.add_option("--seed", load.seed, "Repeat a run's prompts, which a prefix cache may then remember");
  command.add_option("--timeout", flags->timeout, "Give up on a request that is silent for this long")
      ->capture_default_str();
  command.add_flag("--json", flags->json, "Print one JSON object");
  command.footer(
      "Examples:\n"
      "  millrace bench --url http://127.0.0.1:8080 --concurrency 32 --prompt-tokens 64 --output-tokens 64\n"
      "  millrace bench --url http://127.0.0.1:8080 --rate 2 --requests 100 --lengths lengths.csv --json\n"
      "  millrace bench --conversations turns.csv --scale 8 --concurrency 4 --max-pause 10s");
  command.callback([flags] { run_bench(*flags); });
});

}  // namespace
}  // namespace millrace::cli
