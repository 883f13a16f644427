#include "api/metrics.h"

#include <prometheus/metric_family.h>
#include <prometheus/text_serializer.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <ctime>
#include <limits>
#include <numeric>
#include <utility>

namespace millrace::api {
namespace {

using prometheus::MetricType;
using Labels = std::vector<prometheus::ClientMetric::Label>;

// The member of an object, or null.
const Json& member(const Json& object, const char* key) {
  static const Json null;
  return object.contains(key) ? object[key] : null;
}

double number(const Json& value) { return value.is_number() ? value.get<double>() : value == true ? 1 : 0; }

std::string worker_name(const Json& name) { return name.is_string() ? name.get<std::string>() : ""; }

}  // namespace

// vLLM's names follow "millrace_" instead of "vllm:", since Prometheus reserves colons for recording rules.
class MetricsPage {
 public:
  std::string model;  // Labels what is added, unless it is empty.

  // Names that end in _total are counters.
  MetricsPage& family(const std::string& name, const char* help) {
    current_ =
        std::ranges::find(families_, "millrace_" + name, &prometheus::MetricFamily::name) - families_.begin();
    if (current_ == families_.size())
      families_.push_back(
          {"millrace_" + name, help, name.ends_with("_total") ? MetricType::Counter : MetricType::Gauge});
    return *this;
  }

  prometheus::ClientMetric& add(double value, Labels labels = {}) {
    prometheus::ClientMetric& metric = families_[current_].metric.emplace_back();
    metric.label = std::move(labels);
    if (!model.empty()) metric.label.push_back({"model_name", model});
    metric.counter.value = metric.gauge.value = value;
    return metric;
  }

  void add_each(const char* label, const std::map<std::string, double>& counts) {
    for (const auto& [key, count] : counts) add(count, {{label, key}});
  }

  void add_workers(const Json& nodes, const char* key) {
    for (const Json& node : nodes)
      add(number(member(node, key)), {{"worker", worker_name(member(node, "name"))}});
  }

  void add_links(const Json& links, const char* key) {
    for (const Json& link : links) {
      const std::string from = worker_name(member(link, "from"));
      const std::string to = worker_name(member(link, "to"));
      add(number(member(link, key)), {{"from", from}, {"to", to}});
    }
  }

  void add_histogram(const Timings& timings) {
    families_[current_].type = MetricType::Histogram;
    auto& histogram = add(0).histogram;
    histogram.sample_count = timings.count;
    histogram.sample_sum = timings.sum_s;
    std::uint64_t below = 0;
    for (std::size_t i = 0; i < timings.buckets.size(); ++i) {
      const double bound =
          i < Timings::kBounds.size() ? Timings::kBounds[i] : std::numeric_limits<double>::infinity();
      histogram.bucket.push_back({below += timings.buckets[i], bound});
    }
  }

  [[nodiscard]] std::string text() const { return prometheus::TextSerializer().Serialize(families_); }

 private:
  std::vector<prometheus::MetricFamily> families_;
  std::size_t current_ = 0;
};

namespace {

void add_cluster(MetricsPage& page, const Json& cluster) {
  const Json& requests = member(cluster, "requests");
  page.family("num_requests_running", "Requests that hold KV memory.")
      .add(number(member(requests, "running")));
  page.family("num_requests_waiting", "Requests in the queue.").add(number(member(requests, "waiting")));
  page.family("num_preemptions_total", "Times a request gave up its KV memory.")
      .add(number(member(requests, "preempted")));
  page.family("request_resumptions_total", "Times a request moved to another route.")
      .add(number(member(requests, "resumed")));
  page.family("restored_tokens_total", "Tokens whose KV the workers read from their own disks.")
      .add(number(member(requests, "restored_tokens")));
  page.family("fetched_tokens_total", "Tokens whose KV a worker fetched from another.")
      .add(number(member(requests, "fetched_tokens")));
  page.family("predicted_decode_tokens_per_second", "What the plan should serve at full load.")
      .add(number(member(member(cluster, "predicted"), "decode_tokens_per_s")));

  const Json& nodes = member(cluster, "nodes");
  double fullest = 0;
  std::map<std::string, double> states = {{"serving", 0}, {"spare", 0}};
  for (const Json& node : nodes) {
    fullest = std::max(
        fullest, number(member(node, "kv_blocks_used")) / std::max(1.0, number(member(node, "kv_blocks"))));
    ++states[worker_name(member(node, "state"))];
  }
  states["absent"] = static_cast<double>(member(cluster, "absent").size());
  page.family("kv_cache_usage_perc", "KV memory in use on the fullest worker; 1 is all of it.").add(fullest);
  page.family("workers", "Workers by state.").add_each("state", states);
  page.family("worker_tokens_total", "Tokens that a worker has processed.")
      .add_workers(nodes, "tokens_processed");
  page.family("worker_kv_blocks", "A worker's KV blocks.").add_workers(nodes, "kv_blocks");
  page.family("worker_kv_blocks_used", "A worker's KV blocks in use.").add_workers(nodes, "kv_blocks_used");
  page.family("worker_busy_seconds_total", "Time spent on the model.").add_workers(nodes, "busy_s");
  page.family("worker_harvested_seconds_total", "Time given to side tasks.")
      .add_workers(nodes, "harvested_s");
  page.family("worker_idle_seconds_total", "Time spent waiting.").add_workers(nodes, "idle_s");
  page.family("worker_bottleneck", "1 if the worker limits the flow.").add_workers(nodes, "bottleneck");
  page.family("link_tokens_per_second", "Tokens crossing a link; an empty end is the coordinator.")
      .add_links(member(cluster, "links"), "tokens_per_s");
}

Json summary(const Timings& timings) {
  if (timings.count == 0) return nullptr;
  std::vector<float> times(timings.recent.begin(),
                           timings.recent.begin() + std::min<std::uint64_t>(timings.count, Timings::kRecent));
  std::ranges::sort(times);
  const double mean = std::reduce(times.begin(), times.end(), 0.0) / static_cast<double>(times.size());
  return {{"mean", mean}, {"p50", times[times.size() / 2]}, {"p95", times[times.size() * 95 / 100]}};
}

}  // namespace

void Timings::add(double seconds) {
  ++buckets[std::ranges::lower_bound(kBounds, seconds) - kBounds.begin()];
  recent[count++ % kRecent] = static_cast<float>(seconds);
  sum_s += seconds;
}

void Metrics::finished(const char* reason, std::optional<double> took_s, std::int64_t prompt_tokens,
                       std::int64_t cached_tokens) {
  ++finished_[reason];
  if (took_s) request_.add(*took_s);
  prompt_tokens_ += prompt_tokens;
  cached_tokens_ += cached_tokens;
}

Json Metrics::latency() const {
  return {{"ttft_s", summary(first_token_)}, {"token_gap_s", summary(token_gap_)}};
}

Json Metrics::cache_hit_rate() const {
  return prompt_tokens_ > 0 ? Json(static_cast<double>(cached_tokens_) / static_cast<double>(prompt_tokens_))
                            : Json();
}

void Metrics::sample(double now_s, int open_requests) {
  constexpr double kIntervalS = 10;
  constexpr double kHistoryS = 3600;
  most_open_requests_ = std::max(most_open_requests_, open_requests);
  if (!history_.empty() && now_s < history_.back().time_s + kIntervalS) return;
  history_.push_back({now_s, std::time(nullptr), generated_tokens(), prompt_tokens_, cached_tokens_,
                      std::exchange(most_open_requests_, 0)});
  while (history_.front().time_s < now_s - kHistoryS - kIntervalS) history_.pop_front();
}

Json Metrics::history() const {
  Json points = Json::array();
  for (std::size_t i = 1; i < history_.size(); ++i) {
    const Point& before = history_[i - 1];
    const Point& point = history_[i];
    points.push_back({{"time", point.unix_s},
                      {"tokens_per_s", static_cast<double>(point.generated_tokens - before.generated_tokens) /
                                           (point.time_s - before.time_s)},
                      {"requests", point.open_requests},
                      {"prompt_tokens", point.prompt_tokens - before.prompt_tokens},
                      {"cached_tokens", point.cached_tokens - before.cached_tokens}});
  }
  return points;
}

std::string Metrics::prometheus(const std::vector<Subject>& models, const UsageByKey& usage) {
  MetricsPage page;
  for (const Subject& model : models) {
    page.model = model.name;
    model.metrics->add_to(page, model.ready);
    add_cluster(page, *model.cluster);
  }
  page.model.clear();
  for (const auto& [name, used] : usage) {
    const auto add = [&](const char* family, const char* help, std::int64_t count) {
      page.family(family, help).add(static_cast<double>(count), {{"key", name}});
    };
    add("key_requests_total", "Requests by the name of their API key.", used.requests);
    add("key_prompt_tokens_total", "Their prompts' tokens.", used.prompt_tokens);
    add("key_generation_tokens_total", "The tokens generated for them.", used.completion_tokens);
    add("key_batch_tokens_total", "Those of both that were batch work.", used.batch_tokens);
  }
  return page.text();
}

void Metrics::add_to(MetricsPage& page, bool ready) const {
  page.family("ready", "1 while a live route covers every layer.").add(ready ? 1 : 0);
  page.family("prompt_tokens_total", "Prompt tokens of finished requests.")
      .add(static_cast<double>(prompt_tokens_));
  page.family("generation_tokens_total", "Tokens generated.").add(static_cast<double>(generated_tokens()));
  page.family("prefix_cache_queries_total", "Prompt tokens looked up in the prefix cache.")
      .add(static_cast<double>(prompt_tokens_));
  page.family("prefix_cache_hits_total", "Prompt tokens found in the prefix cache.")
      .add(static_cast<double>(cached_tokens_));
  page.family("request_success_total", "Requests answered in full.").add_each("finished_reason", finished_);
  page.family("request_failure_total",
              "Requests that the client left, that failed, or that found the queue full.")
      .add_each("reason", abandoned_);
  page.family("http_responses_total", "HTTP responses by status.").add_each("status", responses_);
  page.family("time_to_first_token_seconds", "From a request's arrival to its first token.")
      .add_histogram(first_token_);
  page.family("inter_token_latency_seconds", "Between two tokens of a reply.").add_histogram(token_gap_);
  page.family("e2e_request_latency_seconds", "From a request's arrival to its last token.")
      .add_histogram(request_);
}

}  // namespace millrace::api
