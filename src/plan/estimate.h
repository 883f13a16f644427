#pragma once

#include <span>
#include <vector>

#include "plan/costs.h"
#include "plan/plan.h"

// Estimates what a pipeline really serves, which is not its max flow. Batches of b decode passes, each with
// its prefill chunk, follow each other at the pace of the slowest machine or link, p(b). A token takes the
// round trip r(b), and only the n requests that fit in KV can be on their way. So the pipeline serves min(b /
// p(b), n / r(b)) tokens a second: the first term grows with b and the second shrinks, and the estimate is
// where they meet.
namespace millrace::plan {

// A machine, and the share of a pipeline's requests that pass through it.
struct Part {
  int machine = 0;
  const StageCost* cost = nullptr;
  double share = 0;
};

// A pipeline's links, summed up.
struct LinkTotals {
  double latency_s = 0;
  double one_token_s = 0;  // The transfer time on all links for a token that travels alone.
  double total_s = 0;      // The transfer time on all links for each decode pass in a batch.
  double uneven_s = 0;     // The part of `total_s` that varies from batch to batch, because routes part.
  // The transfer time for each decode pass on the busiest link, busiest_from -> busiest_to.
  double busiest_s = 0;
  int busiest_from = 0;
  int busiest_to = 0;
  double missing = 0;  // The share of requests, summed over hops, that need a link which is not there.

  // Returns what the link adds to total_s.
  double add(const Costs& costs, int from, int to, int cut, double share);
};

// The estimated throughput of one pipeline, and what limits it.
struct Service {
  double decode_tokens_per_s = 0;
  double batch = 0;
  double pace_s = 0;
  double round_trip_s = 0;
  double kv_requests = 0;
  int slowest = 0;  // The machine that sets the pace, or kCoordinator if the busiest link does.
  int fullest = 0;  // The machine whose KV holds the fewest of the pipeline's requests.
  bool kv_bound = false;
};

// Every part's kv_requests must be above zero.
Service serve(std::span<const Part> parts, const LinkTotals& wires);

// Machines that hold the same layers and share the requests.
struct Replicas {
  std::vector<int> machines;
  int layers = 0;
};

// Shares requests out among each stage's replicas and estimates the result. It keeps its working space
// between calls.
class StagedEstimator {
 public:
  explicit StagedEstimator(const Costs& costs) : costs_(costs) {}

  // Serves nothing if a machine cannot hold its stage.
  Service estimate(std::span<const Replicas> stages);
  // The parts of the last estimate, stage by stage.
  [[nodiscard]] const std::vector<Part>& parts() const { return best_parts_; }
  [[nodiscard]] const LinkTotals& wires() const { return best_wires_; }

 private:
  LinkTotals connect(std::span<const Replicas> stages);
  bool shift_shares(std::span<const Replicas> stages, const Service& service);

  const Costs& costs_;
  std::vector<Part> parts_;
  std::vector<double> link_s_;  // Each part's busiest link.
  std::vector<Part> best_parts_;
  LinkTotals best_wires_;
};

// One pipeline of any shape, with the shares of its requests.
struct Routes {
  Service service;
  std::vector<Part> parts;
  std::vector<Edge> edges;  // With route_share set.
  LinkTotals wires;
};

// The pipelines of a layout that can serve. A machine whose costs are unknown is in none of them.
std::vector<Routes> estimate_routes(const Costs& costs, const Layout& layout);

}  // namespace millrace::plan
