#include "plan/estimate.h"

#include <algorithm>
#include <limits>

namespace millrace::plan {
namespace {

using cluster::kCoordinator;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Where routes part, the pieces of a batch are unequal and queue behind each other. These two say how much
// that lengthens the round trip; they are fitted to the simulator.
constexpr double kQueueingOnReplicas = 5;
constexpr double kQueueingOnLinks = 2;

void time_batch(std::span<const Part> parts, const LinkTotals& wires, Service& service) {
  service.pace_s = std::max(wires.busiest_s * service.batch, 1e-12);
  service.slowest = kCoordinator;
  service.round_trip_s =
      wires.latency_s + (wires.total_s + kQueueingOnLinks * wires.uneven_s) * service.batch + 1e-12;
  double uneven_s2 = 0;
  double decode_heavy_s = service.pace_s;
  double prompt_heavy_s = service.pace_s;
  for (const Part& part : parts) {
    const double decodes = part.share * service.batch;
    const double busy_s = part.cost->seconds(decodes);
    service.round_trip_s += part.share * (decodes < 1 ? part.cost->seconds(1) : busy_s);
    uneven_s2 += part.share * (1 - part.share) * busy_s * busy_s;
    decode_heavy_s = std::max(decode_heavy_s, busy_s * (1 + part.cost->swing));
    prompt_heavy_s = std::max(prompt_heavy_s, busy_s * (1 - part.cost->swing));
    if (busy_s <= service.pace_s) continue;
    service.pace_s = busy_s;
    service.slowest = part.machine;
  }
  service.pace_s = std::max(service.pace_s, (decode_heavy_s + prompt_heavy_s) / 2);
  service.round_trip_s += kQueueingOnReplicas * uneven_s2 / service.pace_s;
}

}  // namespace

double LinkTotals::add(const Costs& costs, int from, int to, int cut, double share) {
  const double capacity = costs.link_capacity(from, to, cut);
  if (capacity <= 0) {
    missing += share;
    return 0;
  }
  const double seconds = share * costs.tokens_per_decode() / capacity;
  latency_s += share * costs.problem().cluster.link(from, to).latency_s;
  one_token_s += share / capacity;
  total_s += share * seconds;
  uneven_s += share * (1 - share) * seconds;
  if (seconds > busiest_s) {
    busiest_s = seconds;
    busiest_from = from;
    busiest_to = to;
  }
  return seconds;
}

Service serve(std::span<const Part> parts, const LinkTotals& wires) {
  Service service{.kv_requests = kInfinity};
  double largest_batch = kInfinity;
  for (const Part& part : parts) {
    largest_batch = std::min(largest_batch, part.cost->max_batch / part.share);
    if (part.cost->kv_requests >= service.kv_requests * part.share) continue;
    service.kv_requests = part.cost->kv_requests / part.share;
    service.fullest = part.machine;
  }
  // The two terms meet at b = n * p(b) / r(b), and p / r changes slowly with b.
  double meeting = service.kv_requests / parts.size();
  for (int i = 0; i < 3; ++i) {
    service.batch = std::max(1.0, std::min({meeting, largest_batch, service.kv_requests}));
    time_batch(parts, wires, service);
    meeting = service.kv_requests * service.pace_s / service.round_trip_s;
  }
  service.kv_bound = meeting <= largest_batch;
  service.decode_tokens_per_s =
      std::min(service.batch / service.pace_s, service.kv_requests / service.round_trip_s);
  return service;
}

Service StagedEstimator::estimate(std::span<const Replicas> stages) {
  parts_.clear();
  LayerRange range;
  for (const Replicas& stage : stages) {
    range = {range.end, range.end + stage.layers};
    if (range.end > costs_.layers() || (range.end == costs_.layers()) != (&stage == &stages.back()))
      return {};
    for (const int machine : stage.machines) {
      const StageCost& cost = costs_.stage(machine, range);
      if (cost.kv_requests == 0) return {};
      parts_.push_back({machine, &cost, 1.0 / stage.machines.size()});
    }
  }
  Service best;
  for (int pass = 0; pass < 4; ++pass) {
    const LinkTotals wires = connect(stages);
    const Service service = serve(parts_, wires);
    if (service.decode_tokens_per_s <= best.decode_tokens_per_s) break;
    best = service;
    best_parts_ = parts_;
    best_wires_ = wires;
    if (!shift_shares(stages, service)) break;
  }
  return best;
}

// A request picks each replica regardless of its earlier picks, so a link's share is the product of the
// shares of its two ends.
LinkTotals StagedEstimator::connect(std::span<const Replicas> stages) {
  LinkTotals wires;
  link_s_.assign(parts_.size(), 0);
  std::size_t previous = 0;
  std::size_t begin = 0;
  int cut = 0;
  for (const Replicas& stage : stages) {
    for (std::size_t to = begin; to < begin + stage.machines.size(); ++to) {
      const Part& part = parts_[to];
      if (begin == 0) wires.add(costs_, kCoordinator, part.machine, 0, part.share);
      if (&stage == &stages.back()) wires.add(costs_, part.machine, kCoordinator, 0, part.share);
      for (std::size_t from = previous; from < begin; ++from) {
        const double seconds =
            wires.add(costs_, parts_[from].machine, part.machine, cut, parts_[from].share * part.share);
        link_s_[from] = std::max(link_s_[from], seconds);
        link_s_[to] = std::max(link_s_[to], seconds);
      }
    }
    cut += stage.layers;
    previous = begin;
    begin += stage.machines.size();
  }
  return wires;
}

// Moves requests to the replicas that have time, KV room and bandwidth to spare. False if little would move.
bool StagedEstimator::shift_shares(std::span<const Replicas> stages, const Service& service) {
  const double running = service.decode_tokens_per_s * service.round_trip_s;
  bool moved = false;
  std::size_t end = 0;
  for (const Replicas& stage : stages) {
    const std::size_t begin = end;
    end += stage.machines.size();
    if (stage.machines.size() == 1) continue;
    double least = kInfinity;
    double total = 0;
    for (std::size_t i = begin; i < end; ++i) {
      Part& part = parts_[i];
      const double busy_s =
          std::max({part.cost->seconds(part.share * service.batch), link_s_[i] * service.batch, 1e-12});
      const double slack = std::min(service.pace_s / busy_s, part.cost->kv_requests / (part.share * running));
      least = std::min(least, slack);
      part.share *= slack;
      total += part.share;
    }
    for (std::size_t i = begin; i < end; ++i) parts_[i].share /= total;
    moved = moved || total > 1.02 * least;
  }
  return moved;
}

}  // namespace millrace::plan
