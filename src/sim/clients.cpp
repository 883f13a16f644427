#include "sim/clients.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.h"

namespace millrace::sim {

Clients::Clients(const plan::Workload& workload, const Options& options)
    : options_(options),
      lengths_(options.lengths),
      length_random_(options.seed),
      time_random_(~options.seed) {
  constexpr int kSteps = 32;
  const auto near = [](double mean, int step) {
    return std::max(1, static_cast<int>(std::lround(mean * (0.5 + (step + 0.5) / kSteps))));
  };
  for (int i = 0; options.lengths.empty() && i < kSteps * kSteps; ++i) {
    lengths_.push_back({near(workload.prompt_tokens, i / kSteps), near(workload.output_tokens, i % kSteps)});
  }
  if (!options.arrivals.empty() && options.requests_per_s > 0) {
    const double total = std::accumulate(options.arrivals.begin(), options.arrivals.end(), 0.0);
    scale_ =
        options.requests_per_s * kArrivalIntervalS * static_cast<double>(options.arrivals.size()) / total;
  }
}

std::optional<Lengths> Clients::next_request(std::size_t open_requests) {
  if (exhausted()) return {};
  if (open_requests >= kMaxOpenRequests) {
    throw InputError("{} requests are open at once, which is the limit; lower the load", kMaxOpenRequests);
  }
  ++drawn_;
  return lengths_[length_random_.below(lengths_.size())];
}

double Clients::next_arrival_s() {
  if (options_.arrivals.empty())
    return time_s_ -= std::log1p(-time_random_.uniform()) / options_.requests_per_s;
  for (; due_s_.empty(); time_s_ += kArrivalIntervalS) {
    if (time_s_ > options_.warmup_s + options_.duration_s) return time_s_;
    carried_ += scale_ * options_.arrivals[time_random_.below(options_.arrivals.size())];
    due_s_.resize(std::lround(std::clamp<double>(carried_, 0, kMaxOpenRequests + 1)));
    carried_ -= static_cast<double>(due_s_.size());
    for (double& due : due_s_) due = time_s_ + kArrivalIntervalS * time_random_.uniform();
    std::ranges::sort(due_s_, std::greater());
  }
  const double due = due_s_.back();
  due_s_.pop_back();
  return due;
}

}  // namespace millrace::sim
