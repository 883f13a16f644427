#include "plan/need.h"

#include <algorithm>

#include "plan/costs.h"

namespace millrace::plan {
namespace {

constexpr double kUsualBatch = 32;
constexpr double kFullBatch = 256;

// One machine's part of a pipeline.
struct Holder {
  const cluster::Curve* batch_s;
  double time;
  double bytes;
  double whole_s = 0;  // The time that a batch would take through all the layers on this machine.
};

double usable_bytes(const Need& need, const Allotment& part) {
  return static_cast<double>(part.memory_bytes - std::min(part.memory_bytes, need.wasted_bytes));
}

// Returns the slowest stage's time for a batch, when each stage takes layers until it is as slow as the
// others, or full. `bytes` is the size of the model with its caches.
double pace_of(const std::vector<Holder>& holders, double bytes) {
  double pace_s = 0;
  for (std::size_t round = 0; round < holders.size(); ++round) {
    double left = 1;
    double speed = 0;
    for (const Holder& holder : holders) {
      const bool is_full = holder.bytes * holder.whole_s < pace_s * bytes;
      left -= is_full ? holder.bytes / bytes : 0;
      speed += is_full ? 0 : 1 / holder.whole_s;
    }
    if (speed == 0 || left <= 1.001 * pace_s * speed) break;
    pace_s = left / speed;
  }
  return pace_s;
}

// As in estimate.h, the batch is where the pace and the round trip allow the same rate.
double rate_with(std::vector<Holder>& holders, double requests, double bytes) {
  double stages = static_cast<double>(holders.size());
  double rate = 0;
  for (int round = 0; round < 2; ++round) {
    const double batch = std::clamp(requests / stages, 1.0, kFullBatch);
    for (Holder& holder : holders) holder.whole_s = holder.batch_s->at(batch) / holder.time;
    const double pace_s = pace_of(holders, bytes);
    double trip_s = 0;
    for (const Holder& holder : holders) trip_s += std::min(pace_s, holder.whole_s * holder.bytes / bytes);
    rate = std::max(rate, std::min(batch / pace_s, requests / trip_s));
    stages = trip_s / pace_s;
  }
  return rate;
}

}  // namespace

double Need::worth(std::size_t machine) const {
  const double seconds = batch_s[machine].at(kUsualBatch);
  return seconds > 0 ? kUsualBatch / seconds : 0;
}

double Need::spare_bytes(const std::vector<Allotment>& own) const {
  double bytes = 0;
  for (const Allotment& part : own) bytes += usable_bytes(*this, part);
  return bytes - static_cast<double>(least_bytes);
}

double Need::throughput(const std::vector<Allotment>& own) const {
  std::vector<Holder> holders;
  const auto least = static_cast<double>(least_bytes);
  const auto each = static_cast<double>(request_bytes);
  double spare = -least;
  for (std::size_t i = 0; i < own.size(); ++i) {
    const double bytes = usable_bytes(*this, own[i]);
    if (own[i].time == 0 || bytes == 0 || batch_s[i].empty()) continue;
    holders.push_back({&batch_s[i], own[i].time, bytes});
    spare += bytes;
  }
  if (holders.empty() || spare < 0) return 0;
  // With fewer requests than fit, the faster machines have room for more of the layers.
  const double most = std::min(spare / std::max(each, 1.0), kFullBatch * static_cast<double>(holders.size()));
  double best = 0;
  for (const double share : {0.95, 0.8, 0.6, 0.35})
    best = std::max(best, rate_with(holders, 1 + share * most, std::max(1.0, least + share * most * each)));
  return best;
}

Need need_of(const Problem& problem) {
  const cluster::Footprint& model = problem.model;
  const Workload& workload = problem.workload;
  const LayerRange all{0, model.layers};
  const cluster::Totals held = model.totals(all);
  Need need{
      .least_bytes = bytes_needed(problem, all),
      .request_bytes = held.state_bytes + held.kv_bytes * static_cast<std::uint64_t>(workload.resident())};
  // Up to a layer goes unused, and a machine at either end holds the embedding or the head again.
  need.wasted_bytes = need.least_bytes / model.layers + (model.weight_bytes(all) - held.weight_bytes) / 2;
  for (const cluster::Machine& machine : problem.cluster.machines()) {
    std::vector<cluster::Curve::Point> points;
    for (int decodes = 1; machine.profile && decodes <= kFullBatch; decodes *= 2) {
      const double seconds = layers_cost(machine, model, all, {}, all)
                                 .seconds(batch_cost(machine, model, steady_load(workload, decodes))) +
                             machine.profile->head.at(decodes);
      if (seconds > 0) points.push_back({1.0 * decodes, seconds});
    }
    need.batch_s.emplace_back(std::move(points));
  }
  return need;
}

}  // namespace millrace::plan
