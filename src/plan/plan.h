#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/json.h"
#include "base/types.h"
#include "plan/groups.h"
#include "plan/layout.h"
#include "plan/problem.h"

// Flows count prompt and decode tokens together; predictions count decode tokens alone.
namespace millrace::plan {

// One machine's part in a plan.
struct Node {
  LayerRange layers;  // Empty: left out, and `left_out` says why.
  int pipeline = 0;
  std::int64_t kv_blocks = 0;  // Each is kKvBlockTokens tokens in every layer held.
  std::uint64_t weight_bytes = 0;
  double capacity_tokens_per_s = 0;
  double flow_tokens_per_s = 0;
  double route_share = 0;  // The share of all requests that should pass through it.
  bool in_min_cut = false;
  std::string left_out;
  int sequences = kMaxStageSequences;  // The most sequences that the machine holds, running and cached.
  int host_expert_layers = 0;          // This many of the last layers keep their experts in host memory.
  // `expert_cache_bytes`, `host_bytes` and `added_bytes` mean what they do in Holding.
  std::uint64_t expert_cache_bytes = 0;
  std::uint64_t host_bytes = 0;
  std::uint64_t added_bytes = 0;
  // `group` and `share` mean what they do in Placement. Edges name only a group's leader, and the group's
  // members have the same flow and KV blocks.
  int group = 0;
  int share = 1;
};

// A link that the layout can use. `to` runs the layers from `from`'s end to its own end, which may be fewer
// than it holds.
struct Edge {
  int from = cluster::kCoordinator;
  int to = cluster::kCoordinator;
  double capacity_tokens_per_s = 0;
  // The edge's part of a maximum flow that is spread evenly over equal choices.
  double flow_tokens_per_s = 0;
  double route_share = 0;  // The routing weight: the share of all requests that should take it.
  bool in_min_cut = false;
};

// The layer before which the edge crosses the model; 0 if it leaves the coordinator.
inline int cut_of(const std::vector<Node>& nodes, const Edge& edge) {
  return edge.from == cluster::kCoordinator ? 0 : nodes[edge.from].layers.end;
}

// The simulated speeds with `users` requests always open.
struct UnderLoad {
  int users = 0;
  double decode_tokens_per_s = 0;
  double stream_tokens_per_s = 0;
  double first_token_s = 0;
};

struct Prediction {
  double decode_tokens_per_s = 0;  // Under saturating load.
  double concurrent_requests = 0;  // The requests that run at once under saturating load.
  double token_gap_s = 0;          // The inter-token latency under saturating load.
  double single_stream_tokens_per_s = 0;
  std::optional<double> first_token_s;  // One stream's time to first token, if that has been simulated.
  std::optional<UnderLoad> under_load;
  // The price of a million decode tokens, counting only the machines in use.
  std::optional<double> price_per_million_tokens;
  bool simulated = false;  // decode_tokens_per_s comes from the simulator.
};

struct Plan {
  std::vector<Node> nodes;  // In the cluster's order.
  std::vector<Edge> edges;
  bool partial_overlap = false;  // Some edge with a route share enters a machine past its first layer.
  double flow_tokens_per_s = 0;
  double flow_bound_tokens_per_s = 0;   // No layout of this cluster has more flow.
  bool optimal = false;                 // No layout has more flow than this one.
  std::optional<Prediction> predicted;  // Set only if every machine in use has a profile.
  std::string min_cut;                  // A sentence on what limits the flow.
  std::string bottleneck;               // A sentence on what limits the objective.
  std::string choice;                   // A sentence on why the plan has groups, or has none.
  std::uint64_t moved_bytes = 0;        // Weights to load that Options::current does not have in place.

  [[nodiscard]] Layout layout() const;
};

// The reason why there is no plan. At most one of the two numbers is above zero; neither is if links are what
// is missing.
struct NoFit {
  std::uint64_t short_bytes = 0;
  // The layers that are missing, when machines' max layers rather than memory are the limit.
  int short_layers = 0;
  std::string message;
};

using Outcome = std::variant<Plan, NoFit>;

inline constexpr int kMaxLayers = 1000;

// What a plan is optimised for. kBalanced is the fastest plan for one stream among those near the best
// throughput, and only tune::best_plan() accepts it.
enum class Objective { kThroughput, kLatency, kFlow, kBalanced };
inline const std::map<std::string, Objective> kObjectives = {{"throughput", Objective::kThroughput},
                                                             {"latency", Objective::kLatency},
                                                             {"flow", Objective::kFlow},
                                                             {"balanced", Objective::kBalanced}};
const std::string& name_of(Objective objective);
enum class Method { kAuto, kMilp, kPetals, kSwarm, kHomogeneous, kSeparate, kSeparatePlus };

struct Options {
  Objective objective = Objective::kThroughput;
  Method method = Method::kAuto;
  double time_limit_s = 10;  // A search that converges stops sooner, and then depends on the seed alone.
  std::uint64_t seed = 0;
  // An optional layout to start from, which may have holes. Layers stay put unless moving pays.
  Layout current;
  Groups groups;                // Each group is planned for as one machine.
  bool one_pipeline = false;    // Every machine is one stage of a single pipeline.
  bool partial_overlap = true;  // For Objective::kFlow: a route may enter a machine past its first layer.
  // `warm_start` and `prune_to_links` apply only to Method::kMilp.
  bool warm_start = true;
  int prune_to_links = 12;  // Each machine keeps this many of its fastest links; 0 keeps all.
};

// The planning functions below may be called from any thread, and use only that thread.
Outcome make_plan(const Problem& problem, const Options& options);
// Returns NoFit if the layout has a hole, has no linked route, or gives a machine more than it can hold.
Outcome score_layout(const Problem& problem, const Layout& layout,
                     Objective objective = Objective::kThroughput);

// The different plans that a search ends with, best first. make_plan() returns the first.
std::variant<std::vector<Plan>, NoFit> make_candidates(const Problem& problem, const Options& options);

inline constexpr int kPlanVersion = 1;
Json plan_to_json(const Problem& problem, const Plan& plan);

}  // namespace millrace::plan
