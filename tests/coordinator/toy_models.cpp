#include "toy_models.h"

#include "model/hyperparameters.h"
#include "toy_engine.h"

namespace millrace::toy {
namespace {

using namespace coordinator;

std::shared_ptr<const ModelSpec> make_spec(int number) {
  Listing listing;
  listing.hash = std::to_string(number);
  if (number == kModels - 1) {
    listing.embedder = {1, 1, 600'000};
    listing.parts[{}] = {};
    return std::make_shared<ModelSpec>(std::make_shared<Listing>(listing),
                                       Options{.context_tokens = kContextTokens});
  }
  listing.shape = shape_of({.name = "toy",
                            .family = &model::family_named("llama"),
                            .layers = 3 + number,
                            .width = 128,
                            .heads = 2,
                            .kv_heads = 2,
                            .head_size = 64,
                            .feed_forward = 128,
                            .vocabulary = kVocabulary,
                            .context = kContextTokens,
                            .norm_epsilon = 1e-5F,
                            .rope = model::Rope{.dimensions = 64}},
                           model::Quantization::kF16);
  listing.metadata = {static_cast<std::uint8_t>(number)};
  for (const model::Part& part : listing.shape.parts({0, listing.shape.layers})) listing.parts[part] = {};
  const std::array drafters = {schedule::Drafter::kNone, schedule::Drafter::kMtp, schedule::Drafter::kModel};
  const auto spec = std::make_shared<ModelSpec>(
      std::make_shared<Listing>(listing),
      Options{.context_tokens = kContextTokens,
              .context_is_flexible = number != 0,
              .least_context_tokens = 32,
              .kv_type = "f32",
              .scheduling = {.drafter = drafters[number],
                             .saving = {.segment_tokens = 16, .least_tokens = 24, .checkpoint_tokens = 10}}});
  for (auto& [context, footprint] : spec->footprints) footprint.needs_snapshots = number == 1;
  return spec;
}

bool is_plan(const plan::Outcome& outcome) { return std::holds_alternative<plan::Plan>(outcome); }

}  // namespace

const std::shared_ptr<const ModelSpec>& model_spec(int number) {
  static const std::array kSpecs = {make_spec(0), make_spec(1), make_spec(2), make_spec(3)};
  return kSpecs.at(number);
}

std::shared_ptr<const ModelSpec> draft_spec(int number) {
  static const auto kSpec = std::make_shared<const ModelSpec>(
      model_spec(0)->listing, Drafting{kDrafterName, kVocabulary, kContextTokens - 16});
  return model_spec(number)->options.scheduling.drafter == schedule::Drafter::kModel ? kSpec : nullptr;
}

plan::Outcome find_layout(const Question& question, std::uint64_t whim) {
  const plan::Problem& problem = question.view.problem;
  const int machines = problem.cluster.size();
  plan::Outcome current = score_remains(problem, question.view.held);
  if (is_plan(current) && whim % 8 != 0) return current;

  plan::Layout layout(machines);
  const int first = static_cast<int>(whim / 32 % machines);
  const int second = (first + 1) % machines;
  const auto may_group = [&](int machine) {
    return problem.cluster.machine(machine).may_group && problem.cluster.machine(machine).max_layers != 0;
  };
  if (whim / 8 % 4 == 0 && first != second && may_group(first) && may_group(second)) {
    layout[first] = {.layers = {0, problem.model.layers}, .group = 1};
    layout[second] = layout[first];
    if (plan::Outcome grouped = score_remains(problem, layout); is_plan(grouped)) return grouped;
    layout = plan::Layout(machines);
  }
  for (int i = 0, begin = 0; i < machines; ++i) {
    const int machine = (first + i) % machines;
    const auto holds = [&](int end) {
      return plan::holding_of(problem, machine, {begin, end}).kv_blocks * kKvBlockTokens >=
             problem.context_tokens;
    };
    int end = begin;
    while (end < problem.model.layers && problem.cluster.machine(machine).max_layers != 0 && holds(end + 1))
      ++end;
    if (end > begin) layout[machine].layers = {begin, end};
    begin = end % problem.model.layers;
  }
  if (plan::Outcome filled = score_remains(problem, layout); is_plan(filled)) return filled;
  // Only the real planner may say that nothing fits. With no time to search, it is quick and repeatable.
  return is_plan(current) ? current : plan::make_plan(problem, {.time_limit_s = 0});
}

}  // namespace millrace::toy
