#include "plan/pipeline.h"

#include <algorithm>
#include <cmath>

#include "plan/stages.h"

namespace millrace::plan {
namespace {

// Strains fall in three bands: a time, short of KV room, and not fitting at all.
constexpr double kCramped = 1e9;
constexpr double kImpossible = 1e18;
// Loading all of a pipeline's weights anew must gain this share of its speed to be worth it.
constexpr double kCostOfMoving = 0.1;
// Low enough that any linked layout wins, and not zero, so that the search can mend links one at a time.
constexpr double kMissingLinkFactor = 1e-6;

}  // namespace

double PipelineJudge::strain(const Pipeline& pipeline, std::size_t stage, int layers, double requests) const {
  const std::vector<int>& machines = pipeline.stages[stage].machines;
  const double replicas = static_cast<double>(machines.size());
  const double batch = std::max(1.0, requests / pipeline.stages.size() / replicas);
  double room = 0;
  double speed = 0;
  for (const int machine : machines) {
    const StageCost& cost = costs_.stage(machine, layers, stage == 0, stage + 1 == pipeline.stages.size());
    if (cost.kv_requests == 0) return kImpossible;
    // For one stream, only the time of each further layer counts: the fastest machines fill up first.
    if (options_.objective == Objective::kLatency) return cost.layer_s[1];
    room += cost.kv_requests;
    const double decodes = std::min(batch, cost.max_batch);
    speed += decodes / batch / cost.seconds(decodes);
  }
  return room < requests ? kCramped * requests / room : replicas / speed;
}

bool PipelineJudge::balance(Pipeline& pipeline, double requests) {
  std::vector<Stage>& stages = pipeline.stages;
  if (stages.empty() || std::ssize(stages) > costs_.layers()) return false;
  if (stages.size() == 1) stages[0].layers = costs_.layers();
  int surplus = -costs_.layers();
  for (const Stage& stage : stages) surplus += stage.layers;
  strains_.resize(stages.size());
  const auto shed = [&](std::size_t i) {
    return stages[i].layers > 1 ? strain(pipeline, i, stages[i].layers, requests) : -1;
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
  const auto take = [&](std::size_t i) { return strain(pipeline, i, stages[i].layers + 1, requests); };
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
  const Wires& wires = estimator_.wires();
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
  for (const Stage& stage : pipeline.stages) {
    range = {range.end, range.end + stage.layers};
    for (const int machine : stage.machines) {
      loaded += bytes_to_load(model, options_.current[machine].layers, range);
      held += model.weight_bytes(range);
    }
  }
  pipeline.score *= 1 - kCostOfMoving * loaded / held;
}

}  // namespace millrace::plan
