#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "base/json.h"

namespace millrace::api {

// Times of one kind: a histogram of them all, and the latest themselves.
struct Timings {
  static constexpr std::array kBounds = {0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1,  0.25,  0.5,
                                         1.0,   2.5,    5.0,   10.0, 20.0,  40.0, 80.0, 160.0, 640.0};
  static constexpr std::size_t kRecent = 1024;

  void add(double seconds);

  std::array<std::uint64_t, kBounds.size() + 1> buckets{};
  std::uint64_t count = 0;
  double sum_s = 0;
  std::array<float, kRecent> recent{};
};

// What the API has served. One thread.
class Metrics {
 public:
  void first_token(double waited_s) { first_token_.add(waited_s); }
  void later_token(double gap_s) { token_gap_.add(gap_s); }
  void finished(const char* reason, double took_s, std::int64_t prompt_tokens, std::int64_t cached_tokens);
  void abandoned(const char* reason) { ++abandoned_[reason]; }
  void responded(int status) { ++responses_[std::to_string(status)]; }

  // {"ttft_s": {"mean", "p50", "p95"}, "token_gap_s": ...} of the latest tokens; null where there are none
  // yet.
  [[nodiscard]] Json latency() const;
  // Prometheus's text format, for these and for `cluster`, which is Service::describe().
  [[nodiscard]] std::string prometheus(const Json& cluster, const std::string& model, bool ready) const;

 private:
  Timings first_token_;
  Timings token_gap_;
  Timings request_;
  std::int64_t prompt_tokens_ = 0;
  std::int64_t cached_tokens_ = 0;
  std::map<std::string, double> finished_ = {{"stop", 0}, {"length", 0}};
  std::map<std::string, double> abandoned_ = {{"abort", 0}, {"error", 0}, {"shed", 0}};
  std::map<std::string, double> responses_;
};

}  // namespace millrace::api
