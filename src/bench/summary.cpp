#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>
#include <format>
#include <numeric>

#include "base/units.h"
#include "bench/load.h"

namespace millrace::bench {
namespace {

Json distribution(std::vector<double> times) {
  if (times.empty())
    return {{"mean", nullptr}, {"p50", nullptr}, {"p95", nullptr}, {"p99", nullptr}, {"max", nullptr}};
  std::ranges::sort(times);
  const auto count = static_cast<double>(times.size());
  const auto rank = [&](double share) {
    return times[static_cast<std::size_t>(std::ceil(share * count)) - 1];
  };
  return {{"mean", std::reduce(times.begin(), times.end()) / count},
          {"p50", rank(0.5)},
          {"p95", rank(0.95)},
          {"p99", rank(0.99)},
          {"max", times.back()}};
}

}  // namespace

Json summary_json(const Measurement& measurement) {
  int failed = 0;
  for (const auto& [message, count] : measurement.failures) failed += count;
  Json summary = {
      {"model", measurement.model},
      {"decode_tokens_per_s", static_cast<double>(measurement.output_tokens) / measurement.duration_s},
      {"ttft_s", distribution(measurement.first_token_s)},
      {"token_gap_s", distribution(measurement.token_gap_s)},
      {"request_s", distribution(measurement.request_s)},
      {"requests_completed", measurement.completed},
      {"requests_failed", failed},
      {"prompt_tokens", measurement.prompt_tokens},
      {"output_tokens", measurement.output_tokens},
      {"cached_tokens", measurement.cached_tokens},
      {"duration_s", measurement.duration_s},
      {"failures", measurement.failures}};
  if (measurement.new_tokens) summary["new_tokens"] = *measurement.new_tokens;
  return summary;
}

std::string summary_text(const Measurement& measurement) {
  const Json summary = summary_json(measurement);
  std::string text = std::format(
      "{:.1f} decode tokens/s: {} tokens out and {} in, over {}\n{} requests completed, {} failed\n",
      summary["decode_tokens_per_s"].get<double>(), measurement.output_tokens, measurement.prompt_tokens,
      format_seconds(measurement.duration_s), measurement.completed, summary["requests_failed"].get<int>());
  for (const auto& [message, count] : measurement.failures)
    text += std::format("  {} x {}\n", count, message);
  if (measurement.completed == 0) return text;
  if (measurement.new_tokens) {
    text += std::format("{} prompt tokens were computed, where a perfect cache would compute {}\n",
                        measurement.prompt_tokens - measurement.cached_tokens, *measurement.new_tokens);
  }

  text += std::format("\n{:16}", "");
  for (const auto& [name, value] : summary["ttft_s"].items()) text += std::format("{:>11}", name);
  for (const auto& [label, key] : {std::pair{"First token", "ttft_s"},
                                   {"Between tokens", "token_gap_s"},
                                   {"Whole request", "request_s"}}) {
    text += std::format("\n{:16}", label);
    for (const Json& value : summary[key])
      text += std::format("{:>11}", value.is_null() ? "-" : format_seconds(value.get<double>()));
  }
  return text + "\n";
}

}  // namespace millrace::bench
