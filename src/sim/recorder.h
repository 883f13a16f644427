#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "sim/simulate.h"

namespace millrace::sim {

// Durations in buckets less than 1% wide, so that memory does not grow with the run.
class Histogram {
 public:
  void add(double seconds);
  [[nodiscard]] Latency summary() const;

 private:
  std::vector<std::uint64_t> counts_;
  std::uint64_t count_ = 0;
  double sum_s_ = 0;
};

// Turns what happens in a simulation into its Result.
class Recorder {
 public:
  // Callbacks that read the cluster's state. The recorder calls them at regular times.
  struct Probe {
    std::function<int()> running;
    std::function<double(int machine)> kv_share;
  };

  Recorder(const plan::Plan& plan, const Options& options, Probe probe);

  [[nodiscard]] double end_s() const { return options_.warmup_s + options_.duration_s; }

  // Call this at the start of each event. Whatever is recorded next happens at `now_s`.
  void advance(double now_s) {
    now_s_ = now_s;
    while (now_s >= next_sample_s_) sample();
  }
  void first_token(double waited_s, int prompt_tokens, bool counts_as_decode);
  void next_token(double gap_s);
  void later_turn(double first_token_s, double whole_s);
  void completed() { result_.requests_completed += measuring() ? 1 : 0; }
  void failed() { result_.requests_failed += measuring() ? 1 : 0; }
  void run(int machine, double seconds, int decodes, int prompt_tokens);

  // `early` means that the last request ended before the time was up.
  Result finish(bool early);

 private:
  struct Sums {
    double busy_s = 0;
    double runs = 0;
    double tokens = 0;
    double kv_share = 0;
    double peak_kv_share = 0;
  };

  [[nodiscard]] bool measuring() const { return now_s_ >= options_.warmup_s; }
  void sample();

  const plan::Plan& plan_;
  const Options& options_;
  Probe probe_;
  Result result_;
  Histogram ttft_;
  Histogram gaps_;
  Histogram turns_;
  Histogram turns_ttft_;
  std::vector<Sums> machines_;
  double now_s_ = 0;
  double next_sample_s_ = 0;
  int samples_ = 0;
  int measured_samples_ = 0;
  double decode_tokens_ = 0;
  double prompt_tokens_ = 0;
  double moment_tokens_ = 0;
  double moment_gaps_ = 0;
  double moment_gap_s_ = 0;
};

}  // namespace millrace::sim
