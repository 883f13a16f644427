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
  double stage_per_hour = 1;  // The hourly price of one stage's device.
  double side_per_hour = 1;   // The hourly price of the device that side tasks would run on otherwise.
  double side_speed = 1;      // The speed of side tasks on their own device, relative to a stage's device.
};

// Totals for one kind of bubble: all labels of a stage that have the same text before the '#'.
struct KindSummary {
  std::string kind;
  std::uint64_t count = 0;
  double share = 0;  // The share of the stage's time that these bubbles took.
  double longest_s = 0;
  double free_bytes = 0;  // The least free memory seen in these bubbles; zero if it was never sampled.
};

struct StageSummary {
  StageRecord record;
  double bubble_share = 0;
  double filled_share = 0;  // The share of bubble time that side work filled.
  std::vector<KindSummary> kinds;
  std::size_t job = 0;  // The index of the stage's job in Summary::jobs.
};

struct JobSummary {
  std::string name;
  // The delays measured on the job's stages, added up as a share of its time. Slack hides some of them, so
  // this errs high.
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
