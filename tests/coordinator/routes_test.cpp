#include "coordinator/routes.h"

#include <gtest/gtest.h>

#include "toy_models.h"

namespace millrace::coordinator {
namespace {

TEST(Routes, AServingGroupKeepsItsRouteAfterAMemberHasHadFaults) {
  constexpr ModelId kModel = 1;
  const ModelSpec& spec = *toy::model_spec(0);
  const cluster::Curve curve({{1, 1e-3}, {32, 8e-3}});
  const auto profile = std::make_shared<cluster::Profile>(cluster::Profile{.decode = curve, .prompt = curve});
  Cluster cluster;
  Stage& group = cluster.stages[1] = {
      {.id = 1, .model = kModel, .layers = {0, spec.layers()}, .context_tokens = toy::kContextTokens},
      StageState::kServing};
  for (const WorkerId id : {1, 2}) {
    Worker& worker = cluster.workers[id] = {.id = id, .name = std::to_string(id), .recent_faults = 10};
    worker.join.device = "cpu";
    worker.models[kModel].profile = profile;
    group.members.push_back({.worker = id, .budget_bytes = toy::kEnoughBytes});
    for (const LinkEnds& ends : cluster.links.add(id, "10.0.0.1")) {
      cluster.links.begin_probe(ends, LinkTable::Purpose::kPlanning);
      cluster.links.record(ends.first, {.peer = ends.second, .latency_s = 1e-4, .bytes_per_s = 1e9});
    }
  }
  EXPECT_TRUE(solve_flow(cluster, kModel, spec, {.prompt_tokens = 20, .output_tokens = 20}, {&group}));
}

}  // namespace
}  // namespace millrace::coordinator
