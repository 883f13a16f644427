#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "base/units.h"
#include "cli/program.h"
#include "import/import.h"
#include "plan/problem.h"
#include "sim/simulate.h"

namespace millrace::cli {

// The flags with which `plan` and `simulate` name a cluster, a model and a workload.
struct ProblemFlags {
  struct Inputs {
    plan::Problem problem;
    std::vector<sim::Lengths> lengths;  // Empty without --lengths.
  };

  void add_to(CLI::App& command) {
    command.add_option("CLUSTER", files.cluster, "A cluster file: Millrace's TOML or Helix's .ini")
        ->required();
    command
        .add_option("--model", model,
                    "A built-in shape (llama2-70b), a config.json, a GGUF file or a Hugging Face name")
        ->required();
    command.add_option("--quantize", quantize, "f32, f16, q8_0 or q4_0 (default: as stored, or f16)");
    command
        .add_option("--context", context,
                    "The longest request that must fit (default: 4096, or the model's if less)")
        ->check(CLI::Range(1, sim::kMaxRequestTokens));
    command
        .add_option("--activations", activation_bits, "Bits for each value sent between stages (default: 16)")
        ->check(CLI::IsMember({32, 16, 8}));
    command.add_option("--profiles", files.profiles, "A folder with a profile folder for each machine type");
    command.add_option("--capacities", files.capacities,
                       "CSV of machine,layers,tokens_per_s for the flow graph");
    command.add_option("--lengths", lengths,
                       "CSV of requests' input and output tokens (default: 750 and 250)");
    CLI::Option* acceptance = command
                                  .add_option("--draft-acceptance", draft_acceptance,
                                              "Model a drafter that guesses right this often, such as 0.7")
                                  ->check(CLI::Range(0.0, 1.0));
    command.add_option("--draft-time", draft_time, "What each of its guesses takes (default: 0ms)")
        ->needs(acceptance);
  }

  [[nodiscard]] std::optional<sim::Drafts> drafts() const {
    if (!draft_acceptance) return std::nullopt;
    return sim::Drafts{*draft_acceptance, draft_time.empty() ? 0 : parse_seconds(draft_time, "--draft-time")};
  }

  [[nodiscard]] Inputs read() const {
    const model::Shape shape = import::find_shape(model, model::optional_quantization(quantize));
    const int tokens = context > 0 ? context : std::min(plan::Problem().context_tokens, shape.context);
    Inputs inputs{plan::read_problem(files, cluster::footprint_of(shape, model::KvType::kF16, tokens)), {}};
    plan::Problem& problem = inputs.problem;
    problem.context_tokens = tokens;
    problem.model.activation_bits = activation_bits;
    if (!lengths.empty()) {
      inputs.lengths = sim::read_lengths(lengths);
      problem.workload = sim::workload_of(inputs.lengths);
    } else if (const double longest = 1.5 * (problem.workload.prompt_tokens + problem.workload.output_tokens);
               longest > problem.context_tokens) {
      problem.workload.prompt_tokens *= problem.context_tokens / longest;
      problem.workload.output_tokens *= problem.context_tokens / longest;
    }
    return inputs;
  }

  plan::ProblemFiles files;
  std::string model;
  std::string quantize;
  fs::path lengths;
  std::optional<double> draft_acceptance;
  std::string draft_time;
  int context = 0;
  int activation_bits = 16;
};

}  // namespace millrace::cli
