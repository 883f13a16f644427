#include "harvest/manager/summary.h"

#include <algorithm>
#include <cmath>
#include <map>

namespace millrace::harvest {
namespace {

constexpr std::uint64_t kLeastSteps = 5;

// Student's t at 97.5%, by the first terms of its expansion around the normal quantile.
double t_value(std::uint64_t samples) {
  const double freedom = std::max(1.0, static_cast<double>(samples) - 1);
  return 1.96 + 2.37 / freedom + 2.82 / std::pow(freedom, 2) + 5.55 / std::pow(freedom, 4);
}

double share(double part, double whole) { return whole > 0 ? part / whole : 0; }

std::vector<KindSummary> kinds_of(const StageRecord& stage) {
  std::map<std::string, KindSummary> by_name;
  for (const LabelRecord& label : stage.labels) {
    KindSummary& kind = by_name[label.name.substr(0, label.name.find('#'))];
    kind.count += label.count;
    kind.share += share(label.total_s, stage.seconds);
    kind.longest_s = std::max(kind.longest_s, label.expected_s);
    if (label.free_bytes > 0 && (kind.free_bytes == 0 || label.free_bytes < kind.free_bytes)) {
      kind.free_bytes = label.free_bytes;
    }
  }
  std::vector<KindSummary> kinds;
  for (auto& [name, kind] : by_name) {
    kind.kind = name;
    kinds.push_back(kind);
  }
  std::ranges::stable_sort(kinds, std::greater(), &KindSummary::share);
  return kinds;
}

std::optional<Estimate> compare_steps(const Moments& alone, const Moments& harvested) {
  const std::uint64_t fewer = std::min(alone.count, harvested.count);
  if (fewer < kLeastSteps || alone.mean <= 0) return std::nullopt;
  const double ratio = harvested.mean / alone.mean;
  const double margin = t_value(fewer) *
                        std::sqrt(harvested.variance_of_mean() + ratio * ratio * alone.variance_of_mean()) /
                        alone.mean;
  return Estimate{ratio - 1, ratio - 1 - margin, ratio - 1 + margin};
}

// `stages` ran at the same time, under one name.
JobSummary summarise_job(const std::vector<const StageRecord*>& stages) {
  JobSummary job{.name = stages.front()->job};
  double squared_margin = 0;
  const StageRecord* busiest = stages.front();
  for (const StageRecord* stage : stages) {
    const double mean = share(stage->delay_s, stage->seconds - stage->delay_s);
    job.time_increase.mean += mean;
    // With no spread to go by, the margin is the value itself.
    squared_margin += stage->delay_share.count < 2 ? mean * mean
                                                   : std::pow(t_value(stage->delay_share.count), 2) *
                                                         stage->delay_share.variance_of_mean();
    if (stage->harvested_s > busiest->harvested_s) busiest = stage;
  }
  job.time_increase.low = std::max(0.0, job.time_increase.mean - std::sqrt(squared_margin));
  job.time_increase.high = job.time_increase.mean + std::sqrt(squared_margin);
  job.step_time_increase = compare_steps(busiest->steps_alone, busiest->steps_harvested);
  return job;
}

}  // namespace

Summary summarise(std::vector<StageRecord> stages, std::vector<Task> tasks, const Prices& prices) {
  Summary summary{.tasks = std::move(tasks), .prices = prices};
  std::ranges::stable_sort(stages, {}, &StageRecord::job);
  std::vector<std::vector<const StageRecord*>> jobs;
  for (const StageRecord& stage : stages) {
    const auto overlaps = [&](const StageRecord* other) {
      return other->job == stage.job && stage.start_s < other->start_s + other->seconds &&
             other->start_s < stage.start_s + stage.seconds;
    };
    if (jobs.empty() || std::ranges::none_of(jobs.back(), overlaps)) jobs.emplace_back();
    jobs.back().push_back(&stage);
  }
  for (std::vector<const StageRecord*>& members : jobs) {
    std::ranges::stable_sort(members, {}, &StageRecord::index);
    const double increase = summary.jobs.emplace_back(summarise_job(members)).time_increase.mean;
    for (const StageRecord* stage : members) {
      summary.stages.push_back({*stage, share(stage->bubble_s, stage->seconds),
                                std::min(1.0, share(stage->harvested_s, stage->bubble_s)), kinds_of(*stage),
                                summary.jobs.size() - 1});
      const double undisturbed_cost = prices.stage_per_hour * stage->seconds / (1 + increase) / 3600;
      summary.harvested_s += stage->harvested_s;
      summary.pipeline_cost += undisturbed_cost;
      summary.slowdown_cost += undisturbed_cost * increase;
    }
  }
  for (const Task& task : summary.tasks)
    summary.harvested_s -= std::min(summary.harvested_s, task.status.lost_s);
  summary.side_value = prices.side_per_hour * summary.harvested_s / prices.side_speed / 3600;
  summary.saving_share = share(summary.side_value - summary.slowdown_cost, summary.pipeline_cost);
  return summary;
}

}  // namespace millrace::harvest
