#include "cli/problem_flags.h"

#include <algorithm>
#include <ranges>

#include "base/error.h"
#include "base/text.h"
#include "base/units.h"
#include "import/import.h"
#include "model/gguf_mixes.h"
#include "plan/fit.h"
#include "tune/context.h"

namespace millrace::cli {
namespace {

constexpr int kLeastContext = 1024;
constexpr int kAgentContextTokens = 131072;
constexpr int kHelixContextTokens = 4096;
constexpr int kHelixActivationBits = 16;

model::Shape shape_in(const std::string& name, const std::string& typed) {
  const std::string type = lower(trim(typed));
  const std::vector<std::string> mixes = model::gguf_mix_names();
  if (std::ranges::count(mixes, type) > 0) return model::in_gguf_mix(import::find_shape(name, {}), type);
  std::optional<model::Quantization> plain;
  try {
    plain = model::optional_quantization(type);
  } catch (const InputError& error) {
    throw InputError("{}, or {}", error.what(), join(mixes, ", "));
  }
  return import::find_shape(name, plain);
}

// A turn computes only its new tokens, but holds and attends to all of its conversation.
void plan_for_conversations(ProblemFlags::Inputs& inputs) {
  std::vector<plan::Lengths> whole;
  for (const sim::Conversation& conversation : inputs.conversations) {
    for (const sim::Turn& turn : conversation) {
      if (turn.lengths.prompt_tokens + turn.lengths.output_tokens > inputs.problem.context_tokens) continue;
      whole.push_back(turn.lengths);
      inputs.lengths.push_back({std::max(1, turn.new_tokens()), turn.lengths.output_tokens});
    }
  }
  if (whole.empty())
    throw InputError("no turn of --conversations fits the context of {} tokens; --scale shortens them",
                     inputs.problem.context_tokens);
  inputs.problem.workload = sim::workload_of(inputs.lengths);
  inputs.problem.workload.resident_tokens = sim::workload_of(whole).resident();
}

}  // namespace

void ProblemFlags::add_to(CLI::App& command) {
  command.add_option("CLUSTER", files.cluster, "A cluster file: Millrace's TOML or Helix's .ini");
  command
      .add_option("--model", models,
                  "A built-in shape (llama2-70b), a config.json, a GGUF file or a Hugging Face name")
      ->allow_extra_args(false);
  command.add_option("--quantize", quantize,
                     "f16, q8_0, q4_k_m or another GGUF type (default: as stored, or f16)");
  command.add_option("--kv-type", kv_type, "How KV is stored (default: auto)")
      ->transform(CLI::IsMember({"auto", "f32", "f16", "q8_0"}, CLI::ignore_case));
  command
      .add_option("--context", context,
                  "The longest request that must fit (default: as `serve` would choose)")
      ->check(CLI::Range(1, sim::kMaxRequestTokens));
  command
      .add_option("--activations", activation_bits, "Bits for each value sent between stages (default: 32)")
      ->check(CLI::IsMember({32, 16, 8}));
  command.add_option("--profiles", files.profiles, "A folder with a profile folder for each machine type");
  command.add_option("--capacities", files.capacities,
                     "CSV of machine,layers,tokens_per_s for the flow graph");
  command.add_option("--lengths", lengths, "CSV of requests' input and output tokens (default: 750 and 250)");
  conversations.add_to(command)->excludes("--lengths");
  CLI::Option* acceptance = command
                                .add_option("--draft-acceptance", draft_acceptance,
                                            "Model a drafter that guesses right this often, such as 0.7")
                                ->check(CLI::Range(0.0, 1.0));
  command.add_option("--draft-time", draft_time, "What each of its guesses takes (default: 0ms)")
      ->needs(acceptance);
}

std::optional<sim::Drafts> ProblemFlags::drafts() const {
  if (!draft_acceptance) return std::nullopt;
  return sim::Drafts{*draft_acceptance, draft_time.empty() ? 0 : parse_seconds(draft_time, "--draft-time")};
}

bool ProblemFlags::is_helix() const {
  return lower(files.cluster.extension().string()) == ".ini" || !files.capacities.empty();
}

const std::string& ProblemFlags::only_model() const {
  if (models.empty()) throw InputError("--model is required");
  if (models.size() > 1) throw InputError("--model may be given only once here");
  return models.front();
}

ProblemFlags::Inputs ProblemFlags::read_model() const { return read(only_model(), kAgentContextTokens); }

ProblemFlags::Inputs ProblemFlags::read(plan::Objective objective, const fs::path& layout) const {
  const std::string& name = only_model();
  if (context > 0 || is_helix()) return read(name, kHelixContextTokens);
  const model::Shape shape = shape_in(name, quantize);
  const plan::Problem longest = read(name, shape.context).problem;
  const auto problem_with = [&](int tokens) {
    plan::Problem problem = longest;
    problem.model = cluster::footprint_of(shape, model::parse_kv_type(kv_type), tokens);
    problem.model.activation_bits = longest.model.activation_bits;
    problem.context_tokens = tokens;
    return problem;
  };
  const auto fits = [&](int tokens) {
    if (layout.empty()) return !plan::find_shortage(problem_with(tokens));
    return std::holds_alternative<plan::Plan>(
        plan::score_layout(problem_with(tokens), plan::read_layout(layout, longest)));
  };
  std::vector<int> contexts = tune::contexts_down_from(longest.context_tokens);
  while (contexts.size() > 1 && !fits(contexts.front())) contexts.erase(contexts.begin());
  const bool takes_longest = !layout.empty() || !conversations.path.empty();
  return read(name,
              takes_longest ? contexts.front() : tune::choose_context(contexts, objective, problem_with));
}

ProblemFlags::Inputs ProblemFlags::read(const std::string& model, int context_tokens) const {
  const model::Shape shape = shape_in(model, quantize);
  const int tokens =
      context > 0 ? context : std::min({context_tokens, shape.context, sim::kMaxRequestTokens});
  const cluster::Footprint footprint = cluster::footprint_of(shape, model::parse_kv_type(kv_type), tokens);
  Inputs inputs{
      files.cluster.empty() ? plan::Problem{.model = footprint} : plan::read_problem(files, footprint),
      {},
      conversations.read()};
  plan::Problem& problem = inputs.problem;
  problem.context_tokens = tokens;
  problem.model.activation_bits = is_helix() ? kHelixActivationBits : 32;
  if (activation_bits > 0) problem.model.activation_bits = activation_bits;
  if (!lengths.empty()) {
    inputs.lengths = sim::read_lengths(lengths);
    problem.workload = sim::workload_of(inputs.lengths);
  } else if (!inputs.conversations.empty()) {
    plan_for_conversations(inputs);
  } else if (const double longest = 1.5 * (problem.workload.prompt_tokens + problem.workload.output_tokens);
             longest > problem.context_tokens) {
    problem.workload.prompt_tokens *= problem.context_tokens / longest;
    problem.workload.output_tokens *= problem.context_tokens / longest;
  }
  return inputs;
}

std::string ProblemFlags::ways_to_fit(plan::Problem problem, std::uint64_t short_bytes) const {
  const model::Shape shape = shape_in(models.front(), quantize);
  const int asked = problem.context_tokens;
  const auto fits = [&](const model::Shape& other, const std::string& kv, int tokens) {
    problem.model = cluster::footprint_of(other, model::parse_kv_type(kv), tokens);
    problem.context_tokens = tokens;
    return !plan::find_shortage(problem);
  };
  std::string ways;
  if (fits(shape, "q8_0", asked)) ways += "\n  --kv-type q8_0";
  for (int tokens = asked - kLeastContext; tokens >= kLeastContext;
       tokens = tokens * 7 / 8 / kLeastContext * kLeastContext) {
    if (!fits(shape, kv_type, tokens)) continue;
    ways += std::format("\n  --context {}", tokens);
    break;
  }
  std::vector<std::string> types = model::gguf_mix_names();
  types.front() = "q8_0";
  for (const std::string& type : types) {
    if (!fits(type == "q8_0" ? quantized(shape, model::Quantization::kQ8_0) : model::in_gguf_mix(shape, type),
              kv_type, asked))
      continue;
    ways += "\n  --quantize " + type;
    break;
  }
  // A new machine needs more than the shortage, since it holds only whole layers and the rest of its memory
  // is wasted.
  const std::uint64_t bytes = short_bytes + 2 * std::ranges::max(shape.layer_bytes);
  ways += std::format("\n  {} more memory in one machine, or another machine with about {}",
                      format_bytes(short_bytes), format_bytes(bytes));
  return "\nAny one of these would make it fit:" + ways;
}

}  // namespace millrace::cli
