#include "plan/pipeline.h"

#include <algorithm>
#include <cmath>

#include "plan/stages.h"

namespace millrace::plan {
namespace {

// A stage's strain falls in one of three bands: a plain time if all is well, kCramped if the stage is short
// of KV room, and kImpossible if it does not fit at all.
constexpr double kCramped = 1e9;
constexpr double kImpossible = 1e18;
// Loading all of a pipeline's weights anew must gain this share of its speed to be worth it.
constexpr double kCostOfMoving = 0.1;
// This penalty is low enough that any linked layout wins. It is not zero, so that the search can mend links
// one at a time.
constexpr double kMissingLinkFactor = 1e-6;

}  // namespace

template <typename CostOn>
double PipelineJudge::strain(const Pipeline& pipeline, std::size_t stage, double requests,
                             const CostOn& cost_on) const {
  const std::vector<int>& machines = pipeline.stages[stage].machines;
  const double replicas = static_cast<double>(machines.size());
  const double batch = std::max(1.0, requests / pipeline.stages.size() / replicas);
  double room = 0;
  double speed = 0;
  for (const int machine : machines) {
    const StageCost& cost = cost_on(machine);
    if (cost.kv_requests == 0) return kImpossible;
    // For one stream, only the time of each further layer counts: the fastest machines fill up first.
    if (options_.objective == Objective::kLatency)
      return cost.batches[1].layer_s + cost.batches[1].context_s +
             cost.layers.host_expert_bytes * cost.batches[1].host_expert_s / cost.layers.work;
    room += cost.kv_requests;
    const double decodes = std::min(batch, cost.max_batch);
    speed += decodes / batch / cost.seconds(decodes);
  }
  return room < requests ? kCramped * requests / room : replicas / speed;
}

bool PipelineJudge::balance(Pipeline& pipeline, double requests) {
  const cluster::Footprint& model = costs_.problem().model;
  if (pipeline.stages.empty() || pipeline.stages.size() >= model.cuts().size()) return false;
  return model.is_uniform() ? balance_equal_layers(pipeline, requests)
                            : balance_unequal_layers(pipeline, requests);
}

bool PipelineJudge::shift(Pipeline& pipeline, std::size_t from, std::size_t to) const {
  std::vector<Replicas>& stages = pipeline.stages;
  int cut = 0;  // The cut beside stage `from` that moves.
  for (std::size_t i = 0; i < from + (to > from ? 1 : 0); ++i) cut += stages[i].layers;
  const cluster::Footprint& model = costs_.problem().model;
  const int count = to > from ? cut - model.cut_at_or_before(cut - 1) : model.cut_after(cut) - cut;
  stages[from].layers -= count;
  stages[to].layers += count;
  return stages[from].layers > 0;
}

// Finds the least limit on strain at which the stages, each taking all that it can, reach the model's end.
bool PipelineJudge::balance_unequal_layers(Pipeline& pipeline, double requests) const {
  std::vector<Replicas>& stages = pipeline.stages;
  const std::vector<int>& cuts = costs_.problem().model.cuts();
  std::vector<int> counts(stages.size());
  double low = 0;  // No lower limit works.
  double high = kImpossible;
  const auto attempt = [&](double limit) {
    double worst = 0;
    double least_refused = kImpossible;
    auto begin = cuts.begin();
    for (std::size_t i = 0; i < stages.size(); ++i) {
      const auto strain_to = [&](int end) {
        const double value = strain(pipeline, i, requests, [&](int machine) -> auto& {
          return costs_.stage(machine, {*begin, end});
        });
        // For one stream, a slow machine's fewest layers must not set the limit for the others.
        return options_.objective == Objective::kLatency && end == begin[1] && value < kImpossible ? 0
                                                                                                   : value;
      };
      const auto last = cuts.end() - static_cast<std::ptrdiff_t>(stages.size() - 1 - i);
      const auto first = i + 1 == stages.size() ? last - 1 : begin + 1;
      const auto refused =
          std::partition_point(first, last, [&](int end) { return strain_to(end) <= limit; });
      if (refused != last) least_refused = std::min(least_refused, strain_to(*refused));
      if (refused == first) {
        low = std::max(limit, least_refused);
        return;
      }
      worst = std::max(worst, strain_to(refused[-1]));
      counts[i] = refused[-1] - *begin;
      begin = refused - 1;
    }
    high = worst;
    for (std::size_t i = 0; i < stages.size(); ++i) stages[i].layers = counts[i];
  };
  attempt(kImpossible / 2);
  if (high == kImpossible) return false;
  while (high > 1.001 * low)
    attempt(low > 0 ? std::sqrt(low * high) : high / static_cast<double>(2 * stages.size()));
  return true;
}

bool PipelineJudge::balance_equal_layers(Pipeline& pipeline, double requests) {
  std::vector<Replicas>& stages = pipeline.stages;
  const auto strain_with = [&](std::size_t i, int layers) {
    return strain(pipeline, i, requests, [&](int machine) -> auto& {
      return costs_.stage(machine, layers, i == 0, i + 1 == stages.size());
    });
  };
  if (stages.size() == 1) stages[0].layers = costs_.layers();
  int surplus = -costs_.layers();
  for (const Replicas& stage : stages) surplus += stage.layers;
  strains_.resize(stages.size());
  const auto shed = [&](std::size_t i) {
    return stages[i].layers > 1 ? strain_with(i, stages[i].layers) : -1;
  };
  for (std::size_t i = 0; i < stages.size() && stages.size() > 1; ++i) {
    for (; shed(i) == kImpossible; --surplus) --stages[i].layers;
  }
  for (std::size_t i = 0; i < stages.size() && surplus > 0; ++i) strains_[i] = shed(i);
  for (; surplus > 0; --surplus) {
    const std::size_t worst = std::ranges::max_element(strains_) - strains_.begin();
    --stages[worst].layers;
    strains_[worst] = shed(worst);
  }
  const auto take = [&](std::size_t i) { return strain_with(i, stages[i].layers + 1); };
  for (std::size_t i = 0; i < stages.size() && surplus < 0; ++i) strains_[i] = take(i);
  for (; surplus < 0; ++surplus) {
    const std::size_t best = std::ranges::min_element(strains_) - strains_.begin();
    if (strains_[best] == kImpossible) return false;
    ++stages[best].layers;
    strains_[best] = take(best);
  }
  return true;
}

void PipelineJudge::score(Pipeline& pipeline) {
  const Service service = estimator_.estimate(pipeline.stages);
  pipeline.score = service.decode_tokens_per_s;
  if (pipeline.score == 0) return;
  pipeline.requests = service.kv_requests;
  const LinkTotals& wires = estimator_.wires();
  if (options_.objective == Objective::kLatency) {
    double token_s = wires.latency_s + wires.total_s + 1e-12;
    for (const Part& part : estimator_.parts()) token_s += part.share * part.cost->single_token_s;
    pipeline.score = 1 / token_s;
  }
  if (wires.missing > 0) pipeline.score *= kMissingLinkFactor / (1 + wires.missing);
  if (options_.current.empty()) return;
  const cluster::Footprint& model = costs_.problem().model;
  double loaded = 0;
  double held = 1;
  LayerRange range;
  for (const Replicas& stage : pipeline.stages) {
    range = {range.end, range.end + stage.layers};
    for (const int machine : stage.machines) {
      loaded += bytes_to_load(model, options_.current[machine].layers, range);
      held += model.weight_bytes(range);
    }
  }
  pipeline.score *= 1 - kCostOfMoving * loaded / held;
}

}  // namespace millrace::plan
