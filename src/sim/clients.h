#pragma once

#include <optional>
#include <vector>

#include "base/random.h"
#include "sim/python_random.h"
#include "sim/simulate.h"

namespace millrace::sim {

// Draws the simulated requests. Lengths and arrival times come from separate random streams, so every policy
// sees the same ones.
class Clients {
 public:
  Clients(const plan::Workload& workload, const Options& options);

  [[nodiscard]] bool is_open_loop() const {
    return options_.requests_per_s > 0 || !options_.arrivals.empty();
  }
  [[nodiscard]] bool is_saturating() const { return !is_open_loop() && options_.concurrency == 0; }
  [[nodiscard]] bool exhausted() const {
    return options_.max_requests > 0 && drawn_ >= options_.max_requests;
  }
  [[nodiscard]] const std::vector<Lengths>& lengths() const { return lengths_; }

  // Returns the next request's lengths, or nothing once exhausted(). Throws InputError if `open_requests` has
  // reached kMaxOpenRequests.
  std::optional<Lengths> next_request(std::size_t open_requests);
  double next_arrival_s();  // The time of the next arrival, under open-loop load.

 private:
  const Options& options_;
  std::vector<Lengths> lengths_;
  PythonRandom length_random_;
  Random time_random_;
  std::int64_t drawn_ = 0;
  double scale_ = 1;
  double time_s_ = 0;
  double carried_ = 0;
  std::vector<double> due_s_;  // The rest of this interval's arrivals, the latest first.
};

}  // namespace millrace::sim
