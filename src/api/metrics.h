#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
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

// What one key has used since the server started, in requests that ended in any way.
struct KeyUsage {
  std::int64_t requests = 0;
  std::int64_t prompt_tokens = 0;
  std::int64_t completion_tokens = 0;
  std::int64_t batch_tokens = 0;  // Those of both that were batch work.

  void add(std::int64_t prompt, std::int64_t completion, bool is_batch);
};
using UsageByKey = std::map<std::string, KeyUsage>;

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

  struct Subject;
  // In Prometheus's text format.
  static std::string prometheus(const std::vector<Subject>& models, const UsageByKey& usage);

 private:
  void add_to(MetricsPage& page, bool ready) const;

  Timings first_token_;
  Timings token_gap_;
  Timings request_;
  std::uint64_t batch_tokens_ = 0;
  std::int64_t prompt_tokens_ = 0;
  std::int64_t cached_tokens_ = 0;
  std::map<std::string, double> finished_ = {{"stop", 0}, {"length", 0}};
  std::map<std::string, double> abandoned_ = {{"abort", 0}, {"error", 0}, {"shed", 0}};
  std::map<std::string, double> responses_;
};

struct Metrics::Subject {
  std::string name;
  const Metrics* metrics;
  const Json* cluster;  // ServedModel::describe()
  bool ready;
};

}  // namespace millrace::api
