#include "report/page.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <format>

#include "base/units.h"
#include "sim/simulate.h"

namespace millrace::sim {
namespace {

constexpr std::size_t kMostDrawnRuns = 3000;
constexpr double kDrawnLoops = 3;

Json section(std::string_view kind, std::string_view title, std::string_view note = {}) {
  return {{"kind", kind}, {"title", title}, {"note", note}};
}

Json summary(const Result& result) {
  Json json = section("tiles", "Summary");
  const auto add = [&](std::string_view label, const std::string& value, const std::string& note) {
    json["tiles"].push_back({{"label", label}, {"value", value}, {"note", note}});
  };
  const auto add_latency = [&](std::string_view label, const Latency& latency) {
    add(label, format_seconds(latency.percentiles[50]), "p95 " + format_seconds(latency.percentiles[95]));
  };
  add("Decode tokens/s", std::format("{:.1f}", result.decode_tokens_per_s),
      std::format("and {:.1f} prompt tokens/s", result.prompt_tokens_per_s));
  add_latency("Median time to first token", result.ttft_s);
  add_latency("Median token gap", result.token_gap_s);
  add("Requests completed", std::to_string(result.requests_completed),
      std::format("{} failed", result.requests_failed));
  return json;
}

Json line(std::string_view title, std::string_view note, std::string_view x_label, std::string_view y_label,
          Json points) {
  Json json = section("lines", title, note);
  json["x_label"] = x_label;
  json["y_label"] = y_label;
  json["series"].push_back({{"name", title}, {"points", std::move(points)}});
  return json;
}

Json distribution(std::string_view title, const Latency& latency) {
  Json points = Json::array();
  for (std::size_t i = 0; i < latency.percentiles.size(); ++i) points.push_back({i, latency.percentiles[i]});
  return line(title, {}, "Percentile", "Seconds", std::move(points));
}

template <typename Value>
Json over_time(std::string_view title, std::string_view unit, const Result& result, Value Moment::* value) {
  Json points = Json::array();
  for (const Moment& moment : result.timeline) points.push_back({moment.time_s, moment.*value});
  return line(title, "The warm-up is included.", "Seconds", unit, std::move(points));
}

Json shares(std::string_view title, const plan::Problem& problem, const Result& result,
            double StageResult::* share) {
  Json json = section("bars", title);
  json["unit"] = "%";
  json["max"] = 100;
  for (const StageResult& stage : result.stages) {
    const cluster::Machine& machine = problem.cluster.machine(stage.machine);
    json["bars"].push_back({{"label", machine.name},
                            {"value", 100 * (stage.*share)},
                            {"note", std::format("{:.0f}%, {}, {}–{}", 100 * (stage.*share), machine.type,
                                                 stage.layers.begin, stage.layers.end - 1)}});
  }
  return json;
}

Json first_runs(const plan::Problem& problem, const Result& result) {
  const double start_s = result.runs.front().start_s;
  const double end_s = start_s + kDrawnLoops * result.token_gap_s.percentiles[95];
  std::vector<Json> spans(problem.cluster.size(), Json::array());
  for (const Run& run : std::span(result.runs).first(std::min(result.runs.size(), kMostDrawnRuns))) {
    if (run.start_s > end_s) break;
    spans[run.machine].push_back({run.start_s - start_s, run.start_s + run.seconds - start_s, run.kind()});
  }
  Json json = section("timeline", "Batches",
                      "The first after the warm-up. A mixed batch has decodes and part of a prompt.");
  json["unit"] = "s";
  json["series"] = {"decode", "mixed", "prompt"};
  for (const StageResult& stage : result.stages) {
    json["rows"].push_back(
        {{"label", problem.cluster.name(stage.machine)}, {"spans", std::move(spans[stage.machine])}});
  }
  return json;
}

}  // namespace

std::string result_to_page(const plan::Problem& problem, const Result& result) {
  Json sections = Json::array({summary(result), distribution("Time to first token", result.ttft_s),
                               distribution("Token gap", result.token_gap_s),
                               shares("Time spent computing", problem, result, &StageResult::busy_share),
                               shares("KV memory in use", problem, result, &StageResult::mean_kv_share)});
  if (!result.runs.empty()) sections.push_back(first_runs(problem, result));
  if (!result.timeline.empty()) {
    sections.push_back(over_time("Throughput", "Decode tokens/s", result, &Moment::decode_tokens_per_s));
    sections.push_back(over_time("Mean token gap", "Seconds", result, &Moment::token_gap_s));
    sections.push_back(over_time("Requests running", "Requests", result, &Moment::running));
  }
  return report::page({{"title", std::format("Simulation of {}", problem.model.name)},
                       {"subtitle", std::format("{} simulated after {} of warm-up, under the {} policy",
                                                format_seconds(result.measured_s),
                                                format_seconds(result.warmup_s), policy_name(result.policy))},
                       {"sections", std::move(sections)}});
}

}  // namespace millrace::sim
