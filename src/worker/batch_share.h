#pragma once

#include <algorithm>
#include <map>

namespace millrace::worker {

// Makes one model's batch work give way to the streams of a worker's other models. Each model's own scheduler
// sees only that model. While another model has a stream, batch work rests after each run for long enough to
// take only a small share of the time. It uses no clock itself.
class BatchShare {
 public:
  using Model = const void*;

  // A run that someone is waiting for has ended, and its sequences usually take `away_s` to come back.
  void note_awaited_run(Model model, double end_s, double away_s) {
    streams_until_s_[model] = end_s + std::max(kLeastPatienceS, 2 * away_s);
  }
  void note_batch_run(double start_s, double end_s) { rests_until_s_ = end_s + (end_s - start_s) / kStretch; }

  // When this model's batch work may run next, if nothing else happens.
  [[nodiscard]] double turn_s(Model model) const {
    double turn_s = 0;
    for (const auto& [other, until_s] : streams_until_s_) {
      if (other != model) turn_s = std::max(turn_s, std::min(until_s, rests_until_s_));
    }
    return turn_s;
  }

 private:
  static constexpr double kStretch = 0.12;  // By how much it may lengthen a stream, as in the scheduler.
  static constexpr double kLeastPatienceS = 0.25;

  std::map<Model, double> streams_until_s_;
  double rests_until_s_ = 0;
};

}  // namespace millrace::worker
