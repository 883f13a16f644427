#include "sim/recorder.h"

#include <algorithm>
#include <bit>

namespace millrace::sim {
namespace {

constexpr int kMoments = 100;
constexpr int kSamplesPerMoment = 10;

// A bucket is a float's exponent and the first seven bits of its fraction.
constexpr int kDroppedBits = 16;

}  // namespace

void Histogram::add(double seconds) {
  const std::size_t bucket = std::bit_cast<std::uint32_t>(static_cast<float>(seconds)) >> kDroppedBits;
  if (bucket >= counts_.size()) counts_.resize(bucket + 1);
  ++counts_[bucket];
  ++count_;
  sum_s_ += seconds;
}

Latency Histogram::summary() const {
  Latency latency;
  if (count_ == 0) return latency;
  latency.count = count_;
  latency.mean = sum_s_ / static_cast<double>(count_);
  std::uint32_t bucket = 0;
  std::uint64_t below = 0;
  for (std::size_t percent = 0; percent < latency.percentiles.size(); ++percent) {
    while (below + counts_[bucket] <= count_ * percent / 100) below += counts_[bucket++];
    latency.percentiles[percent] = std::bit_cast<float>(bucket << kDroppedBits | 1U << (kDroppedBits - 1));
  }
  return latency;
}

Recorder::Recorder(const plan::Plan& plan, const Options& options, Probe probe)
    : plan_(plan), options_(options), probe_(std::move(probe)), machines_(plan.nodes.size()) {
  next_sample_s_ = end_s() / (kMoments * kSamplesPerMoment);
}

void Recorder::sample() {
  const double time_s = next_sample_s_;
  const int running = probe_.running();
  if (time_s > options_.warmup_s) {
    ++measured_samples_;
    result_.mean_running += running;
    for (int i = 0; i < std::ssize(machines_); ++i) {
      if (plan_.nodes[i].layers.empty()) continue;
      const double share = probe_.kv_share(i);
      machines_[i].kv_share += share;
      machines_[i].peak_kv_share = std::max(machines_[i].peak_kv_share, share);
    }
  }
  if (++samples_ % kSamplesPerMoment == 0) {
    result_.timeline.push_back(
        {time_s, moment_tokens_ * kMoments / end_s(), moment_gap_s_ / std::max(1.0, moment_gaps_), running});
    moment_tokens_ = moment_gaps_ = moment_gap_s_ = 0;
  }
  next_sample_s_ = end_s() * ((samples_ + 1.0) / (kMoments * kSamplesPerMoment));
  if (options_.progress) options_.progress(time_s / end_s());
}

void Recorder::first_token(double waited_s, int prompt_tokens, bool counts_as_decode) {
  moment_tokens_ += counts_as_decode ? 1 : 0;
  if (!measuring()) return;
  ttft_.add(waited_s);
  prompt_tokens_ += prompt_tokens;
  decode_tokens_ += counts_as_decode ? 1 : 0;
}

void Recorder::next_token(double gap_s) {
  ++moment_tokens_;
  ++moment_gaps_;
  moment_gap_s_ += gap_s;
  if (!measuring()) return;
  gaps_.add(gap_s);
  ++decode_tokens_;
}

void Recorder::later_turn(double first_token_s, double whole_s) {
  if (!measuring()) return;
  turns_ttft_.add(first_token_s);
  turns_.add(whole_s);
}

void Recorder::run(int machine, double seconds, int decodes, int prompt_tokens) {
  if (!measuring()) return;
  Sums& sums = machines_[machine];
  sums.busy_s += std::min(seconds, end_s() - now_s_);
  ++sums.runs;
  sums.tokens += decodes + prompt_tokens;
  if (options_.keep_runs && result_.runs.size() < kMaxKeptRuns) {
    result_.runs.push_back({machine, now_s_, seconds, decodes, prompt_tokens});
  }
}

Result Recorder::finish(bool early) {
  if (!early) advance(end_s());
  const double measured_s = std::max(1e-9, now_s_ - options_.warmup_s);
  const double samples = std::max(1, measured_samples_);
  result_.policy = options_.policy;
  result_.warmup_s = options_.warmup_s;
  result_.measured_s = measured_s;
  result_.decode_tokens_per_s = decode_tokens_ / measured_s;
  result_.prompt_tokens_per_s = prompt_tokens_ / measured_s;
  result_.ttft_s = ttft_.summary();
  result_.token_gap_s = gaps_.summary();
  result_.turn_s = turns_.summary();
  result_.turn_ttft_s = turns_ttft_.summary();
  result_.mean_running /= samples;
  for (int i = 0; i < std::ssize(machines_); ++i) {
    const Sums& sums = machines_[i];
    if (plan_.nodes[i].layers.empty()) continue;
    result_.stages.push_back({i, plan_.nodes[i].layers, sums.busy_s / measured_s, sums.kv_share / samples,
                              sums.peak_kv_share, sums.tokens / std::max(1.0, sums.runs)});
  }
  std::ranges::stable_sort(result_.stages, {}, [](const StageResult& stage) { return stage.layers.begin; });
  return std::move(result_);
}

}  // namespace millrace::sim
