#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "plan/plan.h"
#include "schedule/scheduler.h"
#include "sim/agents.h"

namespace millrace::sim {

// kMillrace drives the server's own scheduler. The others route as their papers do, under Helix's rules of
// execution.
enum class Policy { kMillrace, kHelix, kSwarm, kRandom, kShortestQueue };

Policy parse_policy(std::string_view name);  // Throws InputError.
std::string_view policy_name(Policy policy);

// A simulated draft model that takes `guess_s` for each draft token. The share `acceptance` of its tokens is
// right.
struct Drafts {
  double acceptance = 0;
  double guess_s = 0;
};

struct Options {
  Policy policy = Policy::kMillrace;
  // Each request's lengths are drawn at random from this list. If it is empty, they lie within half of the
  // workload's means.
  std::vector<Lengths> lengths;

  // The load is open-loop if `requests_per_s` or `arrivals` is given, closed-loop if `concurrency` is given,
  // and otherwise saturating.
  double requests_per_s = 0;     // Poisson arrivals, or the mean to which `arrivals` is scaled.
  std::vector<double> arrivals;  // Requests in an interval; one is drawn for each interval.
  int concurrency = 0;
  std::int64_t max_requests = 0;  // If above 0, the run ends once this many requests have ended.
  // If it has conversations, they are the load, in place of all of the above. Only for Policy::kMillrace.
  Replay replay;

  double warmup_s = 600;
  double duration_s = 1800;
  std::uint64_t seed = 0;

  // The next four options apply only to Policy::kMillrace.
  schedule::Options scheduler;
  std::optional<Drafts> drafts;
  int billed_slice_tokens = 0;  // No prefill chunk costs less than one of this many tokens.
  bool audit = false;           // Recount all KV after every event; slow.

  bool keep_runs = false;                           // Fills Result::runs.
  std::function<void(double share_done)> progress;  // May be empty.
};

inline constexpr int kMaxOpenRequests = 1'000'000;
inline constexpr std::size_t kMaxKeptRuns = 200'000;

struct Latency {
  std::uint64_t count = 0;
  double mean = 0;
  // The percentiles, accurate to within 0.4%. Element 50 is the median.
  std::vector<double> percentiles = std::vector<double>(100);
};

struct StageResult {
  int machine = 0;
  LayerRange layers;
  double busy_share = 0;
  double mean_kv_share = 0;
  double peak_kv_share = 0;  // Above 1 where a policy that ignores KV would have run out.
  double mean_run_tokens = 0;
  double stored_bytes = 0;  // What it has saved of a replay's conversations, without copies of others'.
};

// The figures for one hundredth of the whole simulation, warm-up included.
struct Moment {
  double time_s = 0;
  double decode_tokens_per_s = 0;
  double token_gap_s = 0;  // The mean inter-token latency.
  int running = 0;
};

// One batch's run on one machine.
struct Run {
  int machine = 0;
  double start_s = 0;
  double seconds = 0;
  int decodes = 0;
  int prompt_tokens = 0;

  [[nodiscard]] const char* kind() const {
    return prompt_tokens == 0 ? "decode" : decodes == 0 ? "prompt" : "mixed";
  }
};

struct OneStream {
  double tokens_per_s = 0;
  double ttft_s = 0;
};

// What a simulation measured. Everything but `timeline` and `counters` covers only the time after the
// warm-up.
struct Result {
  Policy policy = Policy::kMillrace;
  double warmup_s = 0;
  double measured_s = 0;
  double decode_tokens_per_s = 0;
  double prompt_tokens_per_s = 0;
  Latency ttft_s;  // The time to first token. Under saturating load it counts from the request's first pass.
  Latency token_gap_s;
  // In a replay, the whole times of the turns after each conversation's first, and their times to first
  // token.
  Latency turn_s;
  Latency turn_ttft_s;
  std::uint64_t requests_completed = 0;
  // Requests that were too long for every route, or that Helix's policy dropped.
  std::uint64_t requests_failed = 0;
  double mean_running = 0;
  schedule::Counters counters;
  std::vector<StageResult> stages;  // Sorted by first layer.
  std::vector<Moment> timeline;
  std::vector<Run> runs;  // The first kMaxKeptRuns runs, if Options::keep_runs is set.
  OneStream one_stream;   // simulate() leaves this for the caller to fill in.
};

// Equal arguments give equal results. May be called from any thread. Throws InputError for options that make
// no sense together, for a machine without a profile, and past kMaxOpenRequests.
Result simulate(const plan::Problem& problem, const plan::Plan& plan, const Options& options);

// Simulates a few of the options' requests, one after another, in place of the load that the options
// describe.
OneStream simulate_one_stream(const plan::Problem& problem, const plan::Plan& plan, Options options);

inline constexpr int kResultVersion = 1;
Json result_to_json(const plan::Problem& problem, const Result& result);
std::string result_to_text(const plan::Problem& problem, const Result& result);
// Result::runs in the Trace Event format, which Perfetto opens.
std::string result_to_trace(const plan::Problem& problem, const Result& result);
std::string result_to_page(const plan::Problem& problem, const Result& result);  // One HTML file.

}  // namespace millrace::sim
