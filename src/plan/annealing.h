#pragma once

#include <algorithm>
#include <cmath>

#include "base/random.h"
#include "base/system.h"

namespace millrace::plan {

class Deadline {
 public:
  explicit Deadline(double seconds) : end_s_(monotonic_seconds() + seconds) {}
  [[nodiscard]] double left_s() const { return end_s_ - monotonic_seconds(); }
  [[nodiscard]] bool passed() const { return left_s() <= 0; }

 private:
  double end_s_;
};

// One run of simulated annealing. It cools by steps, so that the seed alone decides the result, unless it has
// used half of the time left: then it cools by the clock too, and so still ends cold.
class Cooling {
 public:
  Cooling(long steps, double hot, double cold, const Deadline& deadline)
      : steps_(steps),
        hot_(hot),
        cold_(cold),
        deadline_(deadline),
        half_s_(std::max(deadline.left_s() / 2, 1e-9)) {}

  // Advances the run by one step. Returns false when the run is over.
  bool step() {
    if (done_++ % 64 != 0) return true;
    const double progress = std::max(static_cast<double>(done_) / steps_, 1 - deadline_.left_s() / half_s_);
    temperature_ = hot_ * std::pow(cold_ / hot_, progress);
    return progress < 1;
  }

  bool accepts(double gain, Random& random) const {
    return gain >= 0 || (gain > -20 * temperature_ && random.uniform() < std::exp(gain / temperature_));
  }

 private:
  long steps_;
  long done_ = 0;
  double hot_;
  double cold_;
  double temperature_ = 0;
  const Deadline& deadline_;
  double half_s_;
};

}  // namespace millrace::plan
