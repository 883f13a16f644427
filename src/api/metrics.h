#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "api/usage.h"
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

class MetricsPage;

// What the API has served of one model. One thread.
class Metrics {
 public:
  void first_token(double waited_s) { first_token_.add(waited_s); }
  void later_token(double gap_s) { token_gap_.add(gap_s); }
  // Nobody waits for batch work, so its times are left out.
  void batch_token() { ++batch_tokens_; }
  void finished(const char* reason, std::optional<double> took_s, std::int64_t prompt_tokens,
                std::int64_t cached_tokens);
  void abandoned(const char* reason) { ++abandoned_[reason]; }
  void responded(int status) { ++responses_[std::to_string(status)]; }

  // {"ttft_s": {"mean", "p50", "p95"}, "token_gap_s": ...} of the latest tokens; null where there are none
  // yet.
  [[nodiscard]] Json latency() const;

  // The share of finished requests' prompt tokens that came from the prefix cache; null before the first.
  [[nodiscard]] Json cache_hit_rate() const;

  // Call this often. Every ten seconds it adds a point to the history.
  void sample(double now_s, int open_requests);
  // The last hour, as a list of {"time", "tokens_per_s", "requests", "prompt_tokens", "cached_tokens"}.
  [[nodiscard]] Json history() const;

  struct Subject;
  // In Prometheus's text format.
  static std::string prometheus(const std::vector<Subject>& models, const UsageByKey& usage);

 private:
  // The totals at one moment, with the most requests that were open at once since the point before.
  struct Point {
    double time_s = 0;
    std::int64_t unix_s = 0;
    std::uint64_t generated_tokens = 0;
    std::int64_t prompt_tokens = 0;
    std::int64_t cached_tokens = 0;
    int open_requests = 0;
  };

  void add_to(MetricsPage& page, bool ready) const;
  [[nodiscard]] std::uint64_t generated_tokens() const {
    return first_token_.count + token_gap_.count + batch_tokens_;
  }

  Timings first_token_;
  Timings token_gap_;
  Timings request_;
  std::uint64_t batch_tokens_ = 0;
  std::int64_t prompt_tokens_ = 0;
  std::int64_t cached_tokens_ = 0;
  std::map<std::string, double> finished_ = {{"stop", 0}, {"length", 0}};
  std::map<std::string, double> abandoned_ = {{"abort", 0}, {"error", 0}, {"shed", 0}};
  std::map<std::string, double> responses_;
  std::deque<Point> history_;
  int most_open_requests_ = 0;
};

struct Metrics::Subject {
  std::string name;
  const Metrics* metrics;
  const Json* cluster;  // ServedModel::describe()
  bool ready;
};

}  // namespace millrace::api
