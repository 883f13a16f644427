#include "harvest/manager/page.h"

#include <nlohmann/json.hpp>

#include <format>

#include "base/system.h"
#include "base/units.h"
#include "harvest/manager/present.h"
#include "report/page.h"

namespace millrace::harvest {
namespace {

constexpr std::size_t kBubblesShown = 40;  // The number of each stage's bubbles that the timeline shows.

Json tiles(const Summary& summary) {
  double bubble_s = 0;
  Estimate worst;
  for (const StageSummary& stage : summary.stages) bubble_s += stage.record.bubble_s;
  for (const JobSummary& job : summary.jobs) {
    if (job.time_increase.mean > worst.mean) worst = job.time_increase;
  }
  const auto tile = [](const char* label, const std::string& value, const std::string& note) {
    return Json{{"label", label}, {"value", value}, {"note", note}};
  };
  return {{"kind", "tiles"},
          {"tiles",
           {tile("Side work", format_seconds(summary.harvested_s),
                 "in " + format_seconds(bubble_s) + " of bubbles"),
            tile("Bubble time filled", format_percent(bubble_s > 0 ? summary.harvested_s / bubble_s : 0),
                 "on all stages"),
            tile("Time increase", format_percent(worst.mean, 2),
                 std::format("{} to {}, for the worst job", format_percent(worst.low, 2),
                             format_percent(worst.high, 2))),
            tile("Net cost saving", format_percent(summary.saving_share), "at the prices below")}}};
}

Json time_shares(const Summary& summary) {
  Json bars = Json::array();
  for (const StageSummary& stage : summary.stages) {
    const double bubbles = 100 * stage.bubble_share;
    bars.push_back(
        {{"label", std::format("{} stage {}", stage.record.job, stage.record.index)},
         {"values", {100 - bubbles, bubbles * stage.filled_share, bubbles * (1 - stage.filled_share)}}});
  }
  return {{"kind", "bars"}, {"title", "Where each stage's time went"},     {"unit", "%"},
          {"max", 100},     {"series", {"own work", "side work", "idle"}}, {"bars", bars}};
}

// Makes a job's timeline, which ends with the job's last side work, since its tasks may have finished long
// before the job did.
Json timeline(const Summary& summary, std::size_t job) {
  std::vector<const StageRecord*> stages;
  double end_s = 0;
  double last_bubble_s = 0;
  for (const StageSummary& stage : summary.stages) {
    if (stage.job != job || stage.record.bubbles.empty()) continue;
    stages.push_back(&stage.record);
    last_bubble_s = std::max(last_bubble_s, stage.record.bubbles.back().end_s);
    if (!stage.record.work.empty()) end_s = std::max(end_s, stage.record.work.back().end_s);
  }
  if (std::ranges::any_of(stages,
                          [&](const StageRecord* one) { return one->bubbles.front().start_s >= end_s; })) {
    end_s = last_bubble_s;
  }
  double begin_s = 0;
  for (const StageRecord* stage : stages) {
    const std::size_t before =
        std::ranges::count_if(stage->bubbles, [&](const auto& one) { return one.start_s < end_s; });
    begin_s = std::max(begin_s, stage->bubbles[before - std::min(before, kBubblesShown)].start_s);
  }
  Json rows = Json::array();
  for (const StageRecord* stage : stages) {
    Json spans = Json::array();
    const auto add = [&](double from_s, double to_s, const std::string& series) {
      from_s = std::max(from_s, begin_s);
      to_s = std::min(to_s, end_s);
      if (from_s < to_s) spans.push_back({from_s - begin_s, to_s - begin_s, series});
    };
    add(begin_s, stage->start_s + stage->seconds, "own work");
    for (const SpanRecord& bubble : stage->bubbles) add(bubble.start_s, bubble.end_s, "idle");
    for (const SpanRecord& work : stage->work) {
      const auto task =
          std::ranges::find(summary.tasks, work.name, [](const Task& one) { return std::to_string(one.id); });
      add(work.start_s, work.end_s,
          task == summary.tasks.end() ? work.name : work.name + ": " + task->spec.name);
    }
    rows.push_back({{"label", std::format("stage {}", stage->index)}, {"spans", spans}});
  }
  return {{"kind", "timeline"},
          {"title", "Timeline of " + summary.jobs[job].name},
          {"series", Json::array({"own work"})},
          {"rows", rows}};
}

}  // namespace

std::string report_page(const Summary& summary) {
  Json sections = Json::array({tiles(summary), time_shares(summary)});
  for (std::size_t job = 0; job < summary.jobs.size(); ++job) sections.push_back(timeline(summary, job));
  for (const Table& table : report_tables(summary)) {
    sections.push_back({{"kind", "table"},
                        {"title", table.title},
                        {"columns", table.rows.front()},
                        {"rows", std::vector(table.rows.begin() + 1, table.rows.end())}});
  }
  return report::page(
      {{"title", "Harvest report"}, {"subtitle", "Host " + host_name()}, {"sections", sections}});
}

}  // namespace millrace::harvest
