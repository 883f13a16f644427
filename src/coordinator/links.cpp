#include "coordinator/links.h"

#include <cmath>

namespace millrace::coordinator {
namespace {

constexpr std::size_t kSmallCluster = 8;  // Reviewing all of its links takes under 20 s.
// The most links to peers that are measured for a worker that joins a large cluster.
constexpr std::size_t kMostSampledLinks = 4;
constexpr double kClearFactor = 1.5;  // Two measurements of one link can differ by this much.

std::optional<cluster::Link> link_in(const wire::ProbedT& probed) {
  const bool has_rate = std::isnormal(probed.bytes_per_s) && probed.bytes_per_s > 0;
  const bool has_latency = probed.latency_s >= 0 && probed.latency_s < 60;
  if (!probed.error.empty() || !has_rate || !has_latency) return std::nullopt;
  return cluster::Link{probed.bytes_per_s, probed.latency_s};
}

cluster::Link best_of(const cluster::Link& a, const cluster::Link& b) {
  if (!a.exists()) return b;
  return {std::max(a.bytes_per_s, b.bytes_per_s), std::min(a.latency_s, b.latency_s)};
}

bool is_clearly_better(const cluster::Link& a, const cluster::Link& b) {
  return a.bytes_per_s > kClearFactor * b.bytes_per_s || a.latency_s < b.latency_s / kClearFactor;
}

}  // namespace

bool LinkTable::is_large() const { return subnets_.size() > kSmallCluster; }

std::vector<LinkEnds> LinkTable::add(WorkerId worker, const std::string& host) {
  const std::string subnet = host.substr(0, host.find_last_of(".:"));
  subnets_[worker] = subnet_numbers_.try_emplace(subnet, subnet_numbers_.size()).first->second;
  std::vector<LinkEnds> wanted{{worker, 0}};
  for (const auto& [other, other_subnet] : subnets_) {
    for (const LinkEnds& ends : {LinkEnds(worker, other), LinkEnds(other, worker)}) {
      if (other == worker || (is_large() && wanted.size() > kMostSampledLinks)) continue;
      const bool is_first_sample = samples_.try_emplace(subnets_of(ends)).second;
      if (is_first_sample || !is_large()) wanted.push_back(ends);
    }
  }
  return wanted;
}

void LinkTable::remove(WorkerId worker) {
  const auto touches = [&](const auto& entry) {
    return entry.first.first == worker || entry.first.second == worker;
  };
  std::erase_if(measurements_, touches);
  std::erase_if(probes_, touches);
  subnets_.erase(worker);
}

cluster::Link LinkTable::between(WorkerId from, WorkerId to) const {
  if (const auto found = measurements_.find({from, to}); found != measurements_.end())
    return found->second.link;
  if (const auto found = samples_.find(subnets_of({from, to}));
      found != samples_.end() && found->second.exists())
    return found->second;
  // With nothing better to go on, the link is estimated as a path through the coordinator.
  const cluster::Link& up = measurements_.at({from, 0}).link;
  const cluster::Link& down = measurements_.at({to, 0}).link;
  return {std::min(up.bytes_per_s, down.bytes_per_s), up.latency_s + down.latency_s};
}

bool LinkTable::begin_probe(LinkEnds ends, Purpose purpose) {
  const auto [probe, is_new] = probes_.try_emplace(ends, purpose);
  if (purpose == Purpose::kPlanning) probe->second = purpose;
  return is_new;
}

bool LinkTable::record(WorkerId from, const wire::ProbedT& probed) {
  const LinkEnds ends(from, probed.peer);
  const auto probe = probes_.extract(ends);
  if (!probe) return false;
  const std::optional<cluster::Link> link = link_in(probed);
  const bool is_review = probe.mapped() == Purpose::kReview;
  const cluster::Link assumed = is_review ? between(from, probed.peer) : cluster::Link{};
  Measurement& known = measurements_[ends];
  known.is_reviewed = is_review;
  // A failed review does not break a link that has worked. If it is really down, its traffic will show that.
  if (!link && is_review && known.link.exists()) return false;
  if (!link) {
    known.link = {};
    known.error = probed.error.empty() ? "the measurement made no sense" : probed.error;
    return probe.mapped() != Purpose::kRetry;
  }
  // A busy machine only ever makes a link look slower, so the better figures stand.
  known.link = best_of(known.link, *link);
  if (probed.peer != 0) samples_[subnets_of(ends)] = best_of(samples_[subnets_of(ends)], *link);
  has_review_news_ |=
      is_review && (is_clearly_better(known.link, assumed) || is_clearly_better(assumed, known.link));
  return !is_review;
}

std::optional<LinkEnds> LinkTable::next_to_review(std::vector<LinkEnds> used) const {
  for (const auto& [ends, measurement] : measurements_) {
    if (!is_large() && ends.second != 0) used.push_back(ends);
  }
  for (const LinkEnds& ends : used) {
    const auto found = measurements_.find(ends);
    if (found == measurements_.end() || (!found->second.is_reviewed && found->second.link.exists()))
      return ends;
  }
  return std::nullopt;
}

}  // namespace millrace::coordinator
