#include "harvest/policy/placement.h"

#include <algorithm>
#include <cmath>
#include <format>
#include <tuple>
#include <utility>

#include "base/units.h"

namespace millrace::harvest {
namespace {

void sort_for_eviction(std::vector<Resident>& residents) {
  std::ranges::sort(residents, {},
                    [](const Resident& one) { return std::tuple(one.priority, -one.memory_bytes, -one.id); });
}

// Says whether one site can take the task, and which tasks must be evicted for it. The reason is empty if the
// site can take it.
Placement consider(const Request& request, const Site& site) {
  if (!site.closed.empty()) return {.reason = site.closed};
  if (!request.step_is_hint && !step_fits(site, request.step_s)) {
    return {.reason = std::format("its longest bubble is {} and a step takes {}",
                                  format_seconds(site.terms.longest_s), format_seconds(request.step_s))};
  }
  std::vector<Resident> residents = site.residents;
  sort_for_eviction(residents);
  Placement placement;
  double free_bytes = site.free_bytes;
  const auto short_of_memory = [&] { return free_bytes < std::max(request.memory_bytes, 1.0); };
  const auto full = [&] { return std::ssize(residents) - std::ssize(placement.evict) >= site.capacity; };
  for (const Resident& resident : residents) {
    if (resident.priority >= request.priority || !(short_of_memory() || full())) break;
    placement.evict.push_back(resident.id);
    free_bytes += resident.memory_bytes;
  }
  if (short_of_memory()) {
    const std::string need = request.memory_bytes > 0 ? format_bytes(request.memory_bytes) : "some";
    return {.reason = std::format("it has {} of memory free and the task needs {}",
                                  format_bytes(std::max(free_bytes, 0.0)), need)};
  }
  if (full()) return {.reason = std::format("it is full (--tasks-per-stage is {})", site.capacity)};
  return placement;
}

}  // namespace

double usable_share(const Site& site, double step_s) {
  double share = 0;
  for (const BubbleShape& bubble : site.bubbles) {
    const double room_s = bubble.length_s + site.terms.latency_budget_s;
    if (harmless(site.terms, step_s) || bubble.open_ended) {
      share += bubble.per_s * std::max(bubble.length_s, 1e-6);
    } else {
      share += bubble.per_s * std::floor(room_s / step_s) * step_s;
    }
  }
  return share;
}

bool step_fits(const Site& site, double step_s) {
  return site.bubbles.empty() || site.terms.preemptive || usable_share(site, step_s) > 0;
}

Placement place(const Request& request, const std::vector<Site>& sites) {
  constexpr int kReasonsShown = 4;
  Placement best;
  std::tuple<std::size_t, std::ptrdiff_t, double, double> best_cost;
  std::string reasons;
  int refusals = 0;
  for (std::size_t at = 0; at < sites.size(); ++at) {
    const Site& site = sites[at];
    if (request.stage && *request.stage != site.index) continue;
    if (request.gpu && *request.gpu != site.gpu) continue;
    Placement placement = consider(request, site);
    if (!placement.reason.empty()) {
      if (++refusals <= kReasonsShown) {
        reasons += std::format("{}stage {}: {}", reasons.empty() ? "" : "; ", site.index, placement.reason);
      }
      continue;
    }
    const auto rivals = std::ranges::count_if(
        site.residents, [&](const Resident& resident) { return resident.priority >= request.priority; });
    const auto cost =
        std::tuple(placement.evict.size(), rivals, request.memory_bytes > 0 ? 0 : -site.free_bytes,
                   -usable_share(site, request.step_s));
    if (!best.site || cost < best_cost) {
      best = std::move(placement);
      best.site = at;
      best_cost = cost;
    }
  }
  if (best.site) {
    if (!best.evict.empty()) best.reason = "waiting for tasks of lower priority to leave";
  } else if (refusals == 0) {
    best.reason = request.gpu && !sites.empty() ? "no stage is attached on the device that it was using"
                  : request.stage               ? std::format("no stage {} is attached", *request.stage)
                                                : "no stage is attached";
  } else {
    best.reason =
        reasons + (refusals > kReasonsShown ? std::format("; and {} more", refusals - kReasonsShown) : "");
  }
  return best;
}

std::vector<TaskId> shed(std::vector<Resident> residents, double bytes) {
  sort_for_eviction(residents);
  std::vector<TaskId> leaving;
  for (const Resident& resident : residents) {
    if (bytes <= 0) break;
    if (resident.memory_bytes <= 0) continue;
    leaving.push_back(resident.id);
    bytes -= resident.memory_bytes;
  }
  return leaving;
}

void MemoryForecast::observe(double now_s, double total_bytes, double others_bytes) {
  if (now_s >= period_end_s_) {
    earlier_peak_bytes_ = std::exchange(peak_bytes_, 0);
    period_end_s_ = now_s + kPeriodS;
  }
  total_bytes_ = total_bytes;
  peak_bytes_ = std::max(peak_bytes_, others_bytes);
}

double MemoryForecast::lendable_bytes() const {
  return std::max(0.0, total_bytes_ * (1 - kHeadroom) - std::max(peak_bytes_, earlier_peak_bytes_));
}

}  // namespace millrace::harvest
