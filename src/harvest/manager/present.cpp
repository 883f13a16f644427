#include "harvest/manager/present.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"
#include "base/system.h"
#include "base/text.h"
#include "base/units.h"

namespace millrace::harvest {
namespace {

constexpr int kVersion = 1;

Json task_json(const Task& task, bool manager_running) {
  const TaskStatus& status = task.status;
  const bool stopped = status.state == "stopped";
  std::string state = status.state;
  std::string reason = status.reason;
  if (!manager_running && !stopped) {
    state = task.cancelled ? "stopped" : status.run.empty() ? "submitted" : "parked";
    reason = task.cancelled ? "cancelled" : "no manager is running; start one with `millrace harvest start`";
  }
  return {{"id", task.id},
          {"name", task.spec.name},
          {"state", state},
          {"steps", status.steps},
          {"reason", reason},
          {"result", state == "stopped" ? Json(stopped ? status.result : "cancelled") : Json()},
          {"mode", task.spec.imperative ? "imperative" : "iterative"},
          {"priority", task.spec.priority},
          {"stage", manager_running || stopped ? status.place : ""},
          {"runs", status.runs},
          {"worked_s", status.worked_s},
          {"lost_s", status.lost_s},
          {"step_s", status.step_s},
          {"memory_bytes", static_cast<std::uint64_t>(status.memory_bytes)},
          {"command", task.command.words}};
}

Json estimate_json(const Estimate& estimate) {
  return {{"mean", estimate.mean}, {"low", estimate.low}, {"high", estimate.high}};
}

Json stage_json(const StageSummary& stage) {
  const StageRecord& record = stage.record;
  Json kinds = Json::array();
  for (const KindSummary& kind : stage.kinds) {
    kinds.push_back(
        {{"kind", kind.kind},
         {"count", kind.count},
         {"share", kind.share},
         {"longest_s", kind.longest_s},
         {"free_bytes", kind.free_bytes > 0 ? Json(static_cast<std::uint64_t>(kind.free_bytes)) : Json()}});
  }
  return {{"job", record.job},
          {"index", record.index},
          {"device", record.device},
          {"attached", record.attached},
          {"start_s", record.start_s},
          {"seconds", record.seconds},
          {"bubble_s", record.bubble_s},
          {"bubble_share", stage.bubble_share},
          {"harvested_s", record.harvested_s},
          {"filled_share", stage.filled_share},
          {"overruns", record.overruns},
          {"delay_s", record.delay_s},
          {"budget", record.budget},
          {"held_s", record.held_s},
          {"kinds", kinds}};
}

std::string format_estimate(const Estimate& estimate) {
  return std::format("{} ({} to {})", format_percent(estimate.mean, 2), format_percent(estimate.low, 2),
                     format_percent(estimate.high, 2));
}

std::size_t characters(std::string_view text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xc0) != 0x80; });
}

std::string columns(const std::vector<std::vector<std::string>>& rows) {
  std::vector<std::size_t> widths(rows.front().size());
  for (const auto& row : rows) {
    for (std::size_t at = 0; at < row.size(); ++at)
      widths[at] = std::max(widths[at], characters(printable(row[at])));
  }
  std::string text;
  for (const auto& row : rows) {
    for (std::size_t at = 0; at < row.size(); ++at) {
      const std::string cell = printable(row[at]);
      text += cell + std::string(widths[at] + 2 - characters(cell), ' ');
    }
    text.erase(text.find_last_not_of(' ') + 1);
    text += '\n';
  }
  return text;
}

}  // namespace

std::string format_percent(double share, int decimals) {
  return std::format("{:.{}f}%", 100 * share, decimals);
}

std::string task_list_json(const std::vector<Task>& tasks, bool manager_running) {
  Json list = Json::array();
  for (const Task& task : tasks) list.push_back(task_json(task, manager_running));
  return dump_json(
      {{"version", kVersion}, {"host", host_name()}, {"manager", manager_running}, {"tasks", list}});
}

std::string merge_task_lists(std::string_view output) {
  Json hosts = Json::array();
  Json tasks = Json::array();
  for (const std::string_view line : split(output, '\n')) {
    const std::size_t start = line.find(R"({"version":)");
    if (start == std::string_view::npos) continue;
    try {
      Json list = parse_json(line.substr(start), "the launcher's output");
      const Json host = {{"host", list.at("host")}, {"manager", list.at("manager")}};
      // A launcher may run several copies on one host.
      if (std::find(hosts.begin(), hosts.end(), host) != hosts.end()) continue;
      hosts.push_back(host);
      for (Json& task : list.at("tasks")) {
        task["host"] = list.at("host");
        tasks.push_back(std::move(task));
      }
    } catch (const Json::exception& error) {
      throw Error("the launcher's output is not a task list: {}", error.what());
    }
  }
  if (hosts.empty()) throw Error("the launcher printed no task list");
  return dump_json({{"version", kVersion}, {"hosts", hosts}, {"tasks", tasks}});
}

std::string task_list_text(std::string_view json) {
  const Json list = parse_json(json, "the task list");
  if (list.at("tasks").empty()) return "No tasks. Add one with `millrace harvest submit -- COMMAND`.\n";
  std::vector<const char*> keys = {"id", "name", "state", "steps", "worked_s", "stage", "reason"};
  std::vector<std::vector<std::string>> rows = {
      {"ID", "NAME", "STATE", "STEPS", "WORKED", "STAGE", "REASON"}};
  if (list.contains("hosts")) {
    keys.insert(keys.begin(), "host");
    rows[0].insert(rows[0].begin(), "HOST");
  }
  for (const Json& task : list.at("tasks")) {
    std::vector<std::string>& row = rows.emplace_back();
    for (const char* key : keys) {
      const Json& value = task.at(key);
      row.push_back(value.is_string()         ? value.get<std::string>()
                    : value.is_number_float() ? format_seconds(value.get<double>())
                                              : dump_json(value));
    }
  }
  return columns(rows);
}

std::string report_json(const Summary& summary) {
  Json stages = Json::array();
  Json jobs = Json::array();
  Json tasks = Json::array();
  for (const StageSummary& stage : summary.stages) stages.push_back(stage_json(stage));
  for (const JobSummary& job : summary.jobs) {
    jobs.push_back(
        {{"name", job.name},
         {"time_increase", estimate_json(job.time_increase)},
         {"step_time_increase", job.step_time_increase ? estimate_json(*job.step_time_increase) : Json()}});
  }
  for (const Task& task : summary.tasks) tasks.push_back(task_json(task, true));
  const Json cost = {{"price_per_hour", summary.prices.stage_per_hour},
                     {"side_price_per_hour", summary.prices.side_per_hour},
                     {"side_speed", summary.prices.side_speed},
                     {"pipeline", summary.pipeline_cost},
                     {"side_work", summary.side_value},
                     {"slowdown", summary.slowdown_cost},
                     {"saving_share", summary.saving_share}};
  return dump_json({{"version", kVersion},
                    {"host", host_name()},
                    {"harvested_s", summary.harvested_s},
                    {"stages", stages},
                    {"jobs", jobs},
                    {"tasks", tasks},
                    {"cost", cost}},
                   2);
}

std::vector<Table> report_tables(const Summary& summary) {
  Table stages{
      "Stages",
      {{"Job", "Stage", "Device", "Time", "In bubbles", "Filled", "Overruns", "Delay", "Held back"}}};
  Table kinds{"Bubbles by kind",
              {{"Job", "Stage", "Kind", "Count", "Share of time", "Longest", "Memory free"}}};
  for (const StageSummary& stage : summary.stages) {
    const StageRecord& record = stage.record;
    const std::string index = std::to_string(record.index);
    stages.rows.push_back({record.job, index, record.device, format_seconds(record.seconds),
                           format_percent(stage.bubble_share), format_percent(stage.filled_share),
                           std::to_string(record.overruns), format_seconds(record.delay_s),
                           format_seconds(record.held_s)});
    for (const KindSummary& kind : stage.kinds) {
      kinds.rows.push_back({record.job, index, kind.kind, std::to_string(kind.count),
                            format_percent(kind.share), format_seconds(kind.longest_s),
                            kind.free_bytes > 0 ? format_bytes(kind.free_bytes) : "-"});
    }
  }
  Table jobs{"Time increase, with its 95% interval",
             {{"Job", "From measured delays", "Steps with and without side work"}}};
  for (const JobSummary& job : summary.jobs) {
    jobs.rows.push_back(
        {job.name, format_estimate(job.time_increase),
         job.step_time_increase ? format_estimate(*job.step_time_increase) : "too few steps to compare"});
  }
  Table work{"Work done", {{"Task", "Name", "State", "Steps", "Worked", "Step", "Memory", "Note"}}};
  for (const auto& [id, spec, command, status, cancelled] : summary.tasks) {
    work.rows.push_back({std::to_string(id), spec.name, status.state, std::to_string(status.steps),
                         format_seconds(status.worked_s),
                         status.step_s > 0 ? format_seconds(status.step_s) : "-",
                         status.memory_bytes > 0 ? format_bytes(status.memory_bytes) : "-", status.reason});
  }
  const Prices& prices = summary.prices;
  const Table cost{
      std::format("Cost, at {:g} an hour for a stage and {:g} for a side device of {:g} times its speed",
                  prices.stage_per_hour, prices.side_per_hour, prices.side_speed),
      {{"Pipeline alone", "Side work elsewhere", "Slowdown", "Net saving"},
       {std::format("{:.4f}", summary.pipeline_cost), std::format("{:.4f}", summary.side_value),
        std::format("{:.4f}", summary.slowdown_cost), format_percent(summary.saving_share)}}};
  return {stages, kinds, work, jobs, cost};
}

std::string report_text(const Summary& summary) {
  if (summary.stages.empty())
    return "No stage has attached yet. Call harvest.attach() in a trainer while the manager runs.\n";
  std::vector<std::string> parts;
  for (const Table& table : report_tables(summary)) parts.push_back(table.title + '\n' + columns(table.rows));
  return join(parts, "\n");
}

}  // namespace millrace::harvest
