#include "sim/simulate.h"

#include <nlohmann/json.hpp>

#include <memory>

#include "base/error.h"
#include "base/log.h"
#include "base/progress.h"
#include "base/text.h"
#include "base/units.h"
#include "cli/command.h"
#include "cli/problem_flags.h"
#include "cli/remembered.h"

namespace millrace::cli {
namespace {

constexpr double kUntilTheLastEndsS = 1e6;

struct SimulateFlags {
  ProblemFlags problem;
  sim::Options options;
  plan::Lengths fixed;
  std::string policy = "millrace";
  std::string warmup;
  std::string duration;
  fs::path layout;
  fs::path arrivals;
  fs::path trace;
  fs::path report;
  bool json = false;
};

sim::Options read_options(const SimulateFlags& flags) {
  sim::Options options = flags.options;
  options.policy = sim::parse_policy(flags.policy);
  options.drafts = flags.problem.drafts();
  if (options.policy != sim::Policy::kMillrace &&
      (options.drafts || options.billed_slice_tokens > 0 || options.scheduler.kv_fill != 1)) {
    throw InputError("--kv-fill, --bill-slices and --draft-acceptance are for --policy millrace alone");
  }
  if (options.max_requests > 0 || !flags.problem.conversations.path.empty()) {
    options.warmup_s = 0;
    options.duration_s = kUntilTheLastEndsS;
  }
  if (!flags.warmup.empty()) options.warmup_s = parse_seconds(flags.warmup, "--warmup");
  if (!flags.duration.empty()) options.duration_s = parse_seconds(flags.duration, "--duration");
  if (!flags.arrivals.empty()) options.arrivals = sim::read_arrivals(flags.arrivals);
  options.keep_runs = !flags.trace.empty() || !flags.report.empty();
  return options;
}

sim::Result simulate_with_progress(const plan::Problem& problem, const plan::Plan& plan,
                                   sim::Options options) {
  Progress progress("Simulating");
  options.progress = [&](double share_done) { progress.update(share_done); };
  return sim::simulate(problem, plan, options);
}

void warn(const SimulateFlags& flags, const plan::Problem& problem, const sim::Result& result) {
  if (result.ttft_s.count + result.token_gap_s.count == 0) {
    log::warning("No token came after the warm-up; raise the load or --duration, or lower --warmup");
  }
  if (!flags.trace.empty() && result.runs.size() == sim::kMaxKeptRuns) {
    log::info("The trace holds the first {} runs after the warm-up", sim::kMaxKeptRuns);
  }
  for (const sim::StageResult& stage : result.stages) {
    if (stage.peak_kv_share <= 1) continue;
    log::warning("Machine {} would have run out of KV memory, which this policy ignores; lower the load",
                 printable(problem.cluster.name(stage.machine)));
  }
}

void run_simulate(const SimulateFlags& flags) {
  sim::Options options = read_options(flags);
  auto [problem, lengths, conversations] = flags.problem.read(plan::Objective::kThroughput, flags.layout);
  if (flags.fixed.prompt_tokens > 0) {
    lengths = {flags.fixed};
    problem.workload = sim::workload_of(lengths);
  }
  options.lengths = std::move(lengths);
  options.replay = {std::move(conversations), options.concurrency};
  const plan::Outcome outcome = plan::score_layout(problem, plan::read_layout(flags.layout, problem));
  if (const auto* no_fit = std::get_if<plan::NoFit>(&outcome)) {
    throw InputError("{}: {}", flags.layout.string(), no_fit->message);
  }

  sim::Result result = simulate_with_progress(problem, std::get<plan::Plan>(outcome), options);
  result.one_stream = sim::simulate_one_stream(problem, std::get<plan::Plan>(outcome), options);
  warn(flags, problem, result);
  if (!flags.trace.empty()) write_file(flags.trace, sim::result_to_trace(problem, result));
  if (!flags.report.empty()) write_file(flags.report, sim::result_to_page(problem, result));
  print(flags.json ? dump_json(sim::result_to_json(problem, result)) + '\n'
                   : sim::result_to_text(problem, result));
}

void add_load_flags(CLI::App& command, SimulateFlags& flags) {
  sim::Options& options = flags.options;
  const CLI::Range length(1, sim::kMaxRequestTokens);
  CLI::Option* prompt =
      command
          .add_option("--prompt-tokens", flags.fixed.prompt_tokens, "Give every request this prompt length")
          ->check(length)
          ->excludes("--lengths");
  command.add_option("--output-tokens", flags.fixed.output_tokens, "Give every request this reply length")
      ->check(length)
      ->needs(prompt);
  prompt->needs("--output-tokens");
  command.add_option("--rate", options.requests_per_s, "Requests a second (default: saturating load)")
      ->check(CLI::PositiveNumber);
  command.add_option("--arrivals", flags.arrivals,
                     "CSV of recorded arrivals, whose bursts are kept at any --rate");
  command
      .add_option("--concurrency", options.concurrency,
                  "Keep this many requests open, or conversations going")
      ->check(CLI::Range(1, sim::kMaxOpenRequests))
      ->excludes("--rate")
      ->excludes("--arrivals");
  command.add_option("--requests", options.max_requests, "Measure from the start until this many have ended")
      ->check(CLI::PositiveNumber);
  command.get_option("--conversations")->excludes("--prompt-tokens", "--rate", "--arrivals", "--requests");
}

const Command kSimulate(45, [](CLI::App& app) {
  const auto flags = std::make_shared<SimulateFlags>();
  sim::Options& options = flags->options;
  CLI::App* command = app.add_subcommand("simulate", "Predict a plan's throughput and latency under a load");
  flags->problem.add_to(*command);
  command->get_option("CLUSTER")->required();
  command->add_option("--plan", flags->layout, "The layout: plan JSON or Helix's .ini")->required();
  add_load_flags(*command, *flags);
  command->add_option("--policy", flags->policy,
                      "millrace (default), helix, swarm, random or shortest-queue");
  command->add_option("--warmup", flags->warmup, "Simulated time before measuring (default: 600s)");
  command->add_option("--duration", flags->duration, "Simulated time to measure (default: 1800s)");
  command->add_option("--seed", options.seed, "The same seed gives the same bytes");
  command->add_option("--kv-fill", options.scheduler.kv_fill,
                      "Use only this share of KV memory, such as 0.85");
  command
      ->add_option("--bill-slices", options.billed_slice_tokens,
                   "Bill each prompt slice as at least this many tokens")
      ->check(CLI::Range(0, sim::kMaxRequestTokens));
  command->add_option("--trace", flags->trace, "Write every machine's batches as a Perfetto trace");
  command->add_option("--report", flags->report, "Write a page with latency and utilisation plots");
  command->add_flag("--json", flags->json, "Print the result as JSON");
  command->footer(
      "Example:\n  millrace plan examples/clusters/regions.toml --model llama2-70b -o plan.json\n"
      "  millrace simulate examples/clusters/regions.toml --plan plan.json --rate 0.2");
  command->callback([flags, command] {
    // The plan's --capacities are not recalled. They are meant for the max flow, and here they would also
    // weight the routes, which `serve` never does.
    std::vector<std::string> settings = kSettings;
    std::erase(settings, "capacities");
    if (!flags->problem.conversations.path.empty()) std::erase(settings, "lengths");
    recall_settings(*command, flags->layout, settings);
    run_simulate(*flags);
  });
});

}  // namespace
}  // namespace millrace::cli
