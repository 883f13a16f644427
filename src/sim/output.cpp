#include <nlohmann/json.hpp>

#include <format>

#include "base/text.h"
#include "base/units.h"
#include "sim/simulate.h"

namespace millrace::sim {
namespace {

Json latency_to_json(const Latency& latency) {
  Json json = {{"mean", latency.mean}};
  for (const int percent : {5, 25, 50, 75, 95, 99})
    json[std::format("p{}", percent)] = latency.percentiles[percent];
  return json;
}

std::string latency_to_text(const Latency& latency) {
  if (latency.count == 0) return "none measured";
  return std::format("median {}, p95 {}, p99 {}", format_seconds(latency.percentiles[50]),
                     format_seconds(latency.percentiles[95]), format_seconds(latency.percentiles[99]));
}

}  // namespace

Json result_to_json(const plan::Problem& problem, const Result& result) {
  Json nodes = Json::array();
  for (const StageResult& stage : result.stages) {
    nodes.push_back({{"name", problem.cluster.name(stage.machine)},
                     {"layers", {stage.layers.begin, stage.layers.end}},
                     {"busy_share", stage.busy_share},
                     {"mean_kv_share", stage.mean_kv_share},
                     {"peak_kv_share", stage.peak_kv_share},
                     {"mean_run_tokens", stage.mean_run_tokens},
                     {"stored_bytes", stage.stored_bytes}});
  }
  return {{"version", kResultVersion},
          {"policy", policy_name(result.policy)},
          {"warmup_s", result.warmup_s},
          {"duration_s", result.measured_s},
          {"decode_tokens_per_s", result.decode_tokens_per_s},
          {"prompt_tokens_per_s", result.prompt_tokens_per_s},
          {"ttft_s", latency_to_json(result.ttft_s)},
          {"token_gap_s", latency_to_json(result.token_gap_s)},
          {"turn_s", latency_to_json(result.turn_s)},
          {"turn_ttft_s", latency_to_json(result.turn_ttft_s)},
          {"computed_tokens", result.counters.prompt_tokens},
          {"cached_tokens", result.counters.cached_tokens},
          {"restored_tokens", result.counters.restored_tokens + result.counters.fetched_tokens},
          {"single_stream_tokens_per_s", result.one_stream.tokens_per_s},
          {"single_stream_ttft_s", result.one_stream.ttft_s},
          {"requests_completed", result.requests_completed},
          {"requests_failed", result.requests_failed},
          {"mean_running_requests", result.mean_running},
          {"preemptions", result.counters.preemptions},
          {"nodes", std::move(nodes)}};
}

std::string result_to_text(const plan::Problem& problem, const Result& result) {
  std::string text = std::format("Simulated {} after {} of warm-up, under the {} policy.\n\n",
                                 format_seconds(result.measured_s), format_seconds(result.warmup_s),
                                 policy_name(result.policy));
  text += std::format("Throughput   {:.1f} decode tokens/s, {:.1f} prompt tokens/s\n",
                      result.decode_tokens_per_s, result.prompt_tokens_per_s);
  text += std::format("First token  {}\n", latency_to_text(result.ttft_s));
  text += std::format("Token gap    {}\n", latency_to_text(result.token_gap_s));
  if (result.turn_s.count > 0) {
    const schedule::Counters& counters = result.counters;
    text += std::format("Later turns  {}\n", latency_to_text(result.turn_s));
    text += std::format("Prompts      {} tokens computed, {} cached, of which {} came from disks\n",
                        counters.prompt_tokens, counters.cached_tokens,
                        counters.restored_tokens + counters.fetched_tokens);
  }
  text += std::format("One stream   {:.1f} tokens/s, after a first token in {}\n",
                      result.one_stream.tokens_per_s, format_seconds(result.one_stream.ttft_s));
  text += std::format("Requests     {} completed, {} failed, {:.1f} running on average, {} preemptions\n\n",
                      result.requests_completed, result.requests_failed, result.mean_running,
                      result.counters.preemptions);

  std::size_t width = 7;
  for (const StageResult& stage : result.stages)
    width = std::max(width, problem.cluster.name(stage.machine).size());
  text += std::format("{:<{}}  {:<12} {:<10} Busy  KV mean  KV peak  Tokens a run\n", "Machine", width,
                      "Type", "Layers");
  for (const StageResult& stage : result.stages) {
    const cluster::Machine& machine = problem.cluster.machine(stage.machine);
    text += std::format("{:<{}}  {:<12} {:<10} {:3.0f}% {:7.0f}% {:7.0f}% {:13.1f}\n",
                        printable(machine.name), width, printable(machine.type),
                        std::format("[{}, {}]", stage.layers.begin, stage.layers.end), 100 * stage.busy_share,
                        100 * stage.mean_kv_share, 100 * stage.peak_kv_share, stage.mean_run_tokens);
  }
  return text;
}

std::string result_to_trace(const plan::Problem& problem, const Result& result) {
  std::string text = std::format(R"({{"otherData":{{"version":{}}},"traceEvents":[)", kResultVersion);
  text +=
      "\n"
      R"({"ph":"M","pid":1,"name":"process_name","args":{"name":"Simulated cluster"}})";
  std::vector<int> tracks(problem.cluster.size());
  int track = 0;
  for (const StageResult& stage : result.stages) {
    tracks[stage.machine] = ++track;
    const Json name =
        std::format("{} [{}, {}]", problem.cluster.name(stage.machine), stage.layers.begin, stage.layers.end);
    text += std::format(
        ",\n"
        R"({{"ph":"M","pid":1,"tid":{},"name":"thread_name","args":{{"name":{}}}}})",
        track, dump_json(name));
  }
  for (const Run& run : result.runs) {
    // Both ends are rounded alike, since Perfetto drops an event that overlaps the one before it.
    const auto start_us = std::llround(run.start_s * 1e6);
    text += std::format(
        ",\n"
        R"({{"ph":"X","pid":1,"tid":{},"name":"{}","ts":{},"dur":{},)"
        R"("args":{{"decodes":{},"prompt_tokens":{}}}}})",
        tracks[run.machine], run.kind(), start_us, std::llround((run.start_s + run.seconds) * 1e6) - start_us,
        run.decodes, run.prompt_tokens);
  }
  return text + "\n]}\n";
}

}  // namespace millrace::sim
