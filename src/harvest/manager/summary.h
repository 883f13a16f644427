#pragma once

#include <optional>

#include "harvest/manager/records.h"

// What harvesting gained and cost, worked out from the store's records.
namespace millrace::harvest {

// A value with its 95% confidence interval.
struct Estimate {
  double mean = 0;
  double low = 0;
  double high = 0;
};

struct Prices {
  double stage_per_hour = 1;  // One stage's device.
  double side_per_hour = 1;   // The device that side tasks would run on otherwise.
  double side_speed = 1;      // How fast they would run on it, beside a stage's device.
};

struct KindSummary {
  std::string kind;
  std::uint64_t count = 0;
  double share = 0;  // Of the stage's time.
  double longest_s = 0;
  double free_bytes = 0;  // The least that was seen; zero if it was never sampled.
};

struct StageSummary {
  StageRecord record;
  double bubble_share = 0;
  double filled_share = 0;  // Of bubble time.
  std::vector<KindSummary> kinds;
  std::size_t job = 0;  // Its place in Summary::jobs.
};

struct JobSummary {
  std::string name;
  // The delays measured on its stages, added up. Slack hides some of them, so this errs high.
  Estimate time_increase;
  // Steps with side work against steps without, once there are a few of each. The two were not interleaved.
  std::optional<Estimate> step_time_increase;
};

struct Summary {
  std::vector<StageSummary> stages;
  std::vector<JobSummary> jobs;
  std::vector<Task> tasks;
  Prices prices;
  double harvested_s = 0;
  double pipeline_cost = 0;  // What the stages' time would have cost without side tasks.
  double side_value = 0;     // What the side work would have cost elsewhere.
  double slowdown_cost = 0;
  double saving_share = 0;  // (side_value - slowdown_cost) / pipeline_cost.
};

Summary summarise(std::vector<StageRecord> stages, std::vector<Task> tasks, const Prices& prices);

}  // namespace millrace::harvest
