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
#include "cli/remembered.h"
#include "cluster/files.h"
#include "plan/annealing.h"
#include "plan/present.h"
#include "report/page.h"
#include "tune/agents.h"
#include "tune/context.h"
#include "tune/shopping.h"
#include "tune/together.h"
#include "tune/what_if.h"

namespace millrace::cli {
namespace {

constexpr int kUsualUsers = 8;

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
  int users = 0;
  std::vector<double> demands;
  Json settings;
  std::string objective;
  std::string method = "auto";
  std::string time_limit = "10s";
  double wanted_tokens_per_s = 0;
  fs::path prices;
  fs::path from;
  fs::path keep;
  fs::path output;
  fs::path report;
  fs::path cluster_output;
  bool json = false;
};

void list_devices() {
  print(std::format("{:<18} {:>8} {:>12} {:>8}\n", "DEVICE", "MEMORY", "BANDWIDTH", "TFLOPS"));
  for (const cluster::Device& device : cluster::catalogue()) {
    print(std::format("{:<18} {:>8} {:>10}/s {:>8}\n", device.name, format_bytes(device.memory_bytes),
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
        problem,
        {.search = options, .group_size = flags.group_size, .users = flags.users, .lengths = inputs.lengths});
    if (const auto* no_fit = std::get_if<plan::NoFit>(&outcome))
      throw Error("{}{}", no_fit->message,
                  no_fit->short_bytes > 0 ? flags.problem.ways_to_fit(problem, no_fit->short_bytes) : "");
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

// A saturating load can yield fewer tokens a second than a few users do, when its prompts crowd the decodes
// out. In that case, the few users' figures replace the plan's predicted throughput.
void keep_best_throughput(plan::Prediction& predicted) {
  const std::optional<plan::UnderLoad>& load = predicted.under_load;
  if (!load || load->decode_tokens_per_s <= predicted.decode_tokens_per_s) return;
  if (predicted.price_per_million_tokens)
    *predicted.price_per_million_tokens *= predicted.decode_tokens_per_s / load->decode_tokens_per_s;
  predicted.decode_tokens_per_s = load->decode_tokens_per_s;
  predicted.concurrent_requests = load->users;
  predicted.token_gap_s = 1 / load->stream_tokens_per_s;
  predicted.simulated = true;
}

sim::Options load_of(const PlanFlags& flags) {
  sim::Options load;
  load.seed = flags.options.seed;
  load.drafts = flags.problem.drafts();
  return load;
}

void add_one_stream(const PlanFlags& flags, const ProblemFlags::Inputs& inputs, plan::Plan& plan) {
  if (!plan.predicted) return;
  sim::Options load = load_of(flags);
  load.lengths = inputs.lengths;
  try {
    const sim::OneStream alone = sim::simulate_one_stream(inputs.problem, plan, load);
    plan.predicted->first_token_s = alone.ttft_s;
    if (load.drafts) plan.predicted->single_stream_tokens_per_s = alone.tokens_per_s;
    if (!plan.predicted->under_load)
      tune::simulate_users(inputs.problem, plan, inputs.lengths, load.seed,
                           flags.users > 0 ? flags.users : kUsualUsers);
    keep_best_throughput(*plan.predicted);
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

// Returns the layout's speed with 16-bit and with 8-bit activations, as multiples of its speed with 32 bits.
std::map<int, double> rounding_gains(plan::Problem problem, const plan::Plan& plan,
                                     plan::Objective objective) {
  if (objective == plan::Objective::kBalanced) objective = plan::Objective::kThroughput;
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
      "These figures are for {}-bit activations. Rounding them from 32 bits with --activations "
      "here gains {:.0f}% at 16 bits and {:.0f}% at 8.\n",
      bits, std::max(0.0, 100 * (gains.at(16) - 1)), std::max(0.0, 100 * (gains.at(8) - 1)));
}

std::string describe_upgrades(const PlanFlags& flags, const plan::Problem& problem,
                              const plan::Options& options) {
  if (!flags.from.empty() || options.method != plan::Method::kAuto ||
      options.objective == plan::Objective::kFlow)
    return {};
  std::string text;
  for (const tune::Upgrade& upgrade :
       tune::weigh_upgrades(problem, {.search = options, .group_size = flags.group_size})) {
    text += std::format("{:<12}{}: about {:.0f}% more throughput, or {:.0f}% more for one stream\n",
                        text.empty() ? "What if" : "", printable(upgrade.change),
                        100 * (upgrade.throughput - 1), 100 * (upgrade.one_stream - 1));
  }
  return text;
}

void plan_several(const PlanFlags& flags, const plan::Options& options) {
  const std::vector<std::string>& models = flags.problem.models;
  if (!(flags.from / flags.keep / flags.output / flags.report / flags.cluster_output).empty() ||
      flags.users > 0 || !flags.problem.files.profiles.empty() || !flags.problem.files.capacities.empty())
    throw InputError(
        "--from, --keep, -o, --report, --write-cluster, --concurrency, --profiles and --capacities are for "
        "one model");
  const std::vector<double> demands = flags.demands.empty() ? std::vector(models.size(), 1.0) : flags.demands;
  if (demands.size() != models.size()) throw InputError("--demand needs a number for each --model");
  std::vector<plan::Problem> problems;
  tune::Options tuning{.search = options, .group_size = flags.group_size};
  // Without --context, the models get the longest with which they all fit.
  for (const int tokens : tune::contexts_down_from(flags.problem.is_helix() ? plan::Problem().context_tokens
                                                                            : sim::kMaxRequestTokens)) {
    problems.clear();
    for (const std::string& model : models) {
      ProblemFlags::Inputs inputs = flags.problem.read(model, tokens);
      problems.push_back(std::move(inputs.problem));
      tuning.lengths = std::move(inputs.lengths);
    }
    if (flags.problem.context > 0 || tune::fit_together(problems, demands)) break;
  }
  Json plans = Json::array();
  std::vector<std::string> texts;
  for (auto& [allotments, problem, outcome] : tune::plan_together(problems, demands, tuning)) {
    if (const auto* no_fit = std::get_if<plan::NoFit>(&outcome))
      throw Error("{}, beside the others: {}", printable(problem.model.name), no_fit->message);
    auto& plan = std::get<plan::Plan>(outcome);
    if (plan.predicted && !plan.predicted->simulated)
      tune::check_by_simulation(problem, plan, tuning.lengths, options.seed, options.time_limit_s);
    std::string shared;
    for (int i = 0; i < problem.cluster.size(); ++i) {
      if (allotments[i].time == 0) plan.nodes[i].left_out = "it serves another model";
      if (allotments[i].time < 1 && !plan.nodes[i].layers.empty())
        shared += std::format("Shared      it has {:.0f}% of the time of {}\n", 100 * allotments[i].time,
                              printable(problem.cluster.name(i)));
    }
    texts.push_back(plan::plan_to_text(problem, plan) + shared);
    plans.push_back(plan::plan_to_json(problem, plan));
    for (int i = 0; i < problem.cluster.size(); ++i)
      plans.back()["nodes"][i]["time_share"] = allotments[i].time;
  }
  print(flags.json ? dump_json({{"plans", plans}}) + '\n' : join(texts, "\n"));
}

void find_devices(const PlanFlags& flags) {
  const tune::Prices prices = flags.prices.empty() ? tune::Prices() : tune::read_prices(flags.prices);
  const plan::Problem problem = flags.problem.read_model().problem;
  const std::vector<tune::Offer> offers = tune::find_offers(problem, flags.wanted_tokens_per_s, prices);
  print(flags.json ? dump_json(tune::offers_to_json(offers)) + '\n'
                   : tune::offers_to_text(problem, flags.wanted_tokens_per_s, offers));
}

void run_plan(const PlanFlags& flags) {
  if (flags.wanted_tokens_per_s > 0) return find_devices(flags);
  if (flags.problem.files.cluster.empty())
    throw InputError("CLUSTER is required, unless --want asks which devices to get");
  plan::Options options = flags.options;
  options.method = kMethods.at(lower(flags.method));
  // The balanced objective is the default only for Millrace's own search, since no other method can weigh one
  // stream's speed against throughput.
  const bool balances = !flags.problem.is_helix() && options.method == plan::Method::kAuto;
  options.objective = balances ? plan::Objective::kBalanced : plan::Objective::kThroughput;
  if (!flags.objective.empty()) options.objective = plan::kObjectives.at(lower(flags.objective));
  options.time_limit_s = parse_seconds(flags.time_limit, "--time-limit");
  if (flags.problem.models.size() > 1) return plan_several(flags, options);
  const ProblemFlags::Inputs inputs = flags.problem.read(options.objective, flags.from);
  if (!flags.cluster_output.empty())
    write_file(flags.cluster_output, cluster::cluster_to_toml(inputs.problem.cluster));
  if (!flags.keep.empty()) options.current = plan::read_layout(flags.keep, inputs.problem);
  plan::Plan plan = find_plan(flags, inputs, options);
  add_one_stream(flags, inputs, plan);
  Json json = plan::plan_to_json(inputs.problem, plan);
  const std::map<int, double> gains = rounding_gains(inputs.problem, plan, options.objective);
  json["settings"] = flags.settings;
  json["settings"]["context"] = std::to_string(inputs.problem.context_tokens);
  json["activation_bits"] = inputs.problem.model.activation_bits;
  for (const auto& [bits, gain] : gains) json["rounding_gains"][std::to_string(bits)] = gain;
  std::string agents;
  if (!inputs.conversations.empty()) {
    const tune::AgentForecast forecast =
        tune::forecast_agents(inputs.problem, plan, inputs.conversations, load_of(flags));
    json["agents"] = tune::forecast_to_json(forecast);
    agents = tune::forecast_to_text(forecast);
  }
  if (!flags.output.empty()) write_file(flags.output, dump_json(json, 2) + '\n');
  if (!flags.report.empty()) write_file(flags.report, report_page(inputs, plan, options));
  print(flags.json ? dump_json(json) + '\n'
                   : plan::plan_to_text(inputs.problem, plan) + agents +
                         describe_upgrades(flags, inputs.problem, options) +
                         describe_rounding(inputs.problem.model.activation_bits, gains));
}

const Command kPlan(40, [](CLI::App& app) {
  const auto flags = std::make_shared<PlanFlags>();
  plan::Options& options = flags->options;
  CLI::App* command =
      app.add_subcommand("plan", "Place a model on a cluster, and predict its speed and bottleneck");
  flags->problem.add_to(*command);
  command->add_option("--objective", flags->objective, "What to make best (default: balanced)")
      ->check(CLI::IsMember(plan::kObjectives, CLI::ignore_case));
  command->add_option("--concurrency", flags->users, "Plan for this many requests at once")
      ->check(CLI::Range(1, 4096))
      ->excludes("--objective");
  command
      ->add_option("--demand", flags->demands, "With several --model: the ratio of their loads, such as 3,1")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->check(CLI::Range(1e-6, 1e9));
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
  CLI::Option* want =
      command
          ->add_option("--want", flags->wanted_tokens_per_s,
                       "In place of CLUSTER: find the devices that give one stream this many tokens/s")
          ->check(CLI::Range(1e-3, 1e6))
          ->excludes("CLUSTER", "--output", "--report", "--write-cluster", "--from", "--keep");
  command->add_option("--prices", flags->prices, "For --want: a CSV of device and price")->needs(want);
  command
      ->add_flag_callback("--list-devices", list_devices, "Show the device catalogue and the built-in models")
      ->trigger_on_parse();
  command->footer(
      "Examples:\n  millrace plan examples/clusters/home.toml --model qwen3-32b --quantize q8_0\n"
      "  millrace plan examples/clusters/regions.toml --model llama2-70b -o plan.json --report plan.html\n"
      "  millrace plan --model qwen3-32b --quantize q4_k_m --want 20 --prices prices.csv");
  command->callback([flags, command] {
    recall_settings(*command, flags->from.empty() ? flags->keep : flags->from, kSettings);
    flags->settings = settings_of(*command);
    run_plan(*flags);
  });
});

}  // namespace
}  // namespace millrace::cli
