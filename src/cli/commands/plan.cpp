#include "plan/plan.h"

#include <nlohmann/json.hpp>

#include <map>
#include <memory>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "base/units.h"
#include "cli/command.h"
#include "cli/group_flag.h"
#include "cli/problem_flags.h"
#include "cluster/files.h"
#include "plan/annealing.h"
#include "plan/present.h"
#include "report/page.h"
#include "tune/tune.h"

namespace millrace::cli {
namespace {

const std::map<std::string, plan::Method> kMethods = {{"auto", plan::Method::kAuto},
                                                      {"milp", plan::Method::kMilp},
                                                      {"petals", plan::Method::kPetals},
                                                      {"swarm", plan::Method::kSwarm},
                                                      {"homogeneous", plan::Method::kHomogeneous},
                                                      {"separate", plan::Method::kSeparate},
                                                      {"separate-plus", plan::Method::kSeparatePlus}};

struct PlanFlags {
  ProblemFlags problem;
  plan::Options options;
  int group_size = tune::kAnyGroups;
  std::string objective = "throughput";
  std::string method = "auto";
  std::string time_limit = "10s";
  fs::path from;
  fs::path keep;
  fs::path output;
  fs::path report;
  fs::path cluster_output;
  bool json = false;
};

void list_devices() {
  print(std::format("{:<12} {:>8} {:>12} {:>8}\n", "DEVICE", "MEMORY", "BANDWIDTH", "TFLOPS"));
  for (const cluster::Device& device : cluster::catalogue()) {
    print(std::format("{:<12} {:>8} {:>10}/s {:>8}\n", device.name, format_bytes(device.memory_bytes),
                      format_bytes(device.memory_bytes_per_s), device.flops / 1e12));
  }
  print("\nT4x4 is four T4 in one machine. Built-in models: " + join(model::builtin_shape_names(), ", ") +
        "\n");
  throw CLI::Success();
}

plan::Plan find_plan(const PlanFlags& flags, const ProblemFlags::Inputs& inputs,
                     const plan::Options& options) {
  const plan::Problem& problem = inputs.problem;
  if (flags.from.empty()) {
    plan::Outcome outcome = tune::best_plan(
        problem, {.search = options, .group_size = flags.group_size, .lengths = inputs.lengths});
    if (const auto* no_fit = std::get_if<plan::NoFit>(&outcome)) throw Error("{}", no_fit->message);
    return std::get<plan::Plan>(std::move(outcome));
  }
  const plan::Objective objective =
      options.objective == plan::Objective::kBalanced ? plan::Objective::kThroughput : options.objective;
  plan::Outcome outcome = plan::score_layout(problem, plan::read_layout(flags.from, problem), objective);
  if (const auto* no_fit = std::get_if<plan::NoFit>(&outcome))
    throw InputError("{}: {}", flags.from.string(), no_fit->message);
  auto& plan = std::get<plan::Plan>(outcome);
  if (objective == plan::Objective::kThroughput) {
    tune::check_by_simulation(problem, plan, inputs.lengths, options.seed, options.time_limit_s);
  }
  return std::move(plan);
}

void add_one_stream(const PlanFlags& flags, const ProblemFlags::Inputs& inputs, plan::Plan& plan) {
  if (!plan.predicted) return;
  const sim::Options load{
      .lengths = inputs.lengths, .seed = flags.options.seed, .drafts = flags.problem.drafts()};
  try {
    const sim::OneStream alone = sim::simulate_one_stream(inputs.problem, plan, load);
    plan.predicted->first_token_s = alone.ttft_s;
    if (load.drafts) plan.predicted->single_stream_tokens_per_s = alone.tokens_per_s;
  } catch (const InputError& error) {
    log::warning("One stream was not simulated: {}", error.what());
  }
}

std::string report_page(const ProblemFlags::Inputs& inputs, const plan::Plan& plan,
                        const plan::Options& options) {
  std::vector<plan::Baseline> baselines = plan::make_baselines(inputs.problem, options.seed);
  const plan::Deadline deadline(options.time_limit_s);
  for (plan::Baseline& baseline : baselines) {
    auto* other = std::get_if<plan::Plan>(&baseline.outcome);
    if (other == nullptr || !plan.predicted || !plan.predicted->simulated) continue;
    tune::check_by_simulation(inputs.problem, *other, inputs.lengths, options.seed, deadline.left_s());
  }
  return report::page(plan::plan_to_document(inputs.problem, plan, baselines));
}

// What the layout does with each size of activations, as a multiple of what it does with them unrounded.
std::map<int, double> rounding_gains(plan::Problem problem, const plan::Plan& plan,
                                     plan::Objective objective) {
  std::map<int, double> rates;
  for (const int bits : {32, 16, 8}) {
    problem.model.activation_bits = bits;
    const plan::Outcome outcome = plan::score_layout(problem, plan.layout(), objective);
    const auto* scored = std::get_if<plan::Plan>(&outcome);
    if (scored == nullptr) return {};
    rates[bits] = !scored->predicted || objective == plan::Objective::kFlow ? scored->flow_tokens_per_s
                  : objective == plan::Objective::kLatency ? scored->predicted->single_stream_tokens_per_s
                                                           : scored->predicted->decode_tokens_per_s;
  }
  if (rates[32] <= 0) return {};
  return {{16, rates[16] / rates[32]}, {8, rates[8] / rates[32]}};
}

std::string describe_rounding(int bits, const std::map<int, double>& gains) {
  if (gains.empty()) return {};
  return std::format(
      "These figures are for {}-bit activations. `serve` sends 32 unless --activations rounds them, which "
      "here gains {:.0f}% at 16 bits and {:.0f}% at 8.\n",
      bits, std::max(0.0, 100 * (gains.at(16) - 1)), std::max(0.0, 100 * (gains.at(8) - 1)));
}

void run_plan(const PlanFlags& flags) {
  plan::Options options = flags.options;
  options.objective = plan::kObjectives.at(lower(flags.objective));
  options.method = kMethods.at(lower(flags.method));
  options.time_limit_s = parse_seconds(flags.time_limit, "--time-limit");
  const ProblemFlags::Inputs inputs = flags.problem.read();
  if (!flags.cluster_output.empty())
    write_file(flags.cluster_output, cluster::cluster_to_toml(inputs.problem.cluster));
  if (!flags.keep.empty()) options.current = plan::read_layout(flags.keep, inputs.problem);
  plan::Plan plan = find_plan(flags, inputs, options);
  add_one_stream(flags, inputs, plan);
  Json json = plan::plan_to_json(inputs.problem, plan);
  const std::map<int, double> gains = rounding_gains(inputs.problem, plan, options.objective);
  json["activation_bits"] = flags.problem.activation_bits;
  for (const auto& [bits, gain] : gains) json["rounding_gains"][std::to_string(bits)] = gain;
  if (!flags.output.empty()) write_file(flags.output, dump_json(json, 2) + '\n');
  if (!flags.report.empty()) write_file(flags.report, report_page(inputs, plan, options));
  print(flags.json ? dump_json(json) + '\n'
                   : plan::plan_to_text(inputs.problem, plan) +
                         describe_rounding(flags.problem.activation_bits, gains));
}

const Command kPlan(40, [](CLI::App& app) {
  const auto flags = std::make_shared<PlanFlags>();
  plan::Options& options = flags->options;
  CLI::App* command =
      app.add_subcommand("plan", "Place a model on a cluster, and predict its speed and bottleneck");
  flags->problem.add_to(*command);
  command->add_option("--objective", flags->objective, "What to make best (default: throughput)")
      ->check(CLI::IsMember(plan::kObjectives, CLI::ignore_case));
  add_group_flag(*command, flags->group_size);
  CLI::Option* method =
      command->add_option("--method", flags->method, "Our search (auto), Helix's MILP, or a baseline")
          ->check(CLI::IsMember(kMethods, CLI::ignore_case));
  CLI::Option* keep = command->add_option("--keep", flags->keep,
                                          "Start from this layout, and move layers only where it pays");
  command
      ->add_option("--from", flags->from,
                   "Score this layout (plan JSON or Helix's .ini) instead of searching")
      ->excludes(method)
      ->excludes(keep);
  command->add_flag("--one-pipeline", options.one_pipeline, "Make every machine a stage of one pipeline");
  command->add_option("--time-limit", flags->time_limit,
                      "Stop by then (default: 10s); most searches end sooner");
  command->add_option("--seed", options.seed, "Seed of the search and the simulations");
  command->add_flag("!--no-overlap", options.partial_overlap,
                    "For flow: a route enters each machine at its first layer");
  command->add_flag("!--no-warm-start", options.warm_start,
                    "For the MILP: do not start from the search's layout");
  command
      ->add_option("--prune", options.prune_to_links,
                   "For the MILP: the links each machine keeps (default: 12; 0 for all)")
      ->check(CLI::NonNegativeNumber);
  command->add_option("-o,--output", flags->output, "Write the plan as JSON");
  command->add_option("--report", flags->report, "Write a page with pictures and baselines");
  command->add_option("--write-cluster", flags->cluster_output,
                      "Write the cluster as TOML, with the costs in use");
  command->add_flag("--json", flags->json, "Print the plan as JSON");
  command
      ->add_flag_callback("--list-devices", list_devices, "Show the device catalogue and the built-in models")
      ->trigger_on_parse();
  command->footer(
      "Examples:\n  millrace plan examples/clusters/home.toml --model qwen3-32b --quantize q8_0\n"
      "  millrace plan examples/clusters/regions.toml --model llama2-70b -o plan.json --report plan.html");
  command->callback([flags] { run_plan(*flags); });
});

}  // namespace
}  // namespace millrace::cli
