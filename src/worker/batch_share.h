#pragma once

#include <algorithm>
#include <map>

#include "schedule/topology.h"

namespace millrace::worker {

// Makes one stage's batch work give way to the streams of a worker's other stages, which the first stage's
// scheduler cannot see. While another stage has a stream, batch work pauses after each run for long enough to
// take only a small share of the time. This class reads no clock itself.
class BatchShare {
 public:
  // Notes the end of a run that a client is waiting for. Its sequences usually take `away_s` to come back to
  // this stage.
  void note_awaited_run(schedule::StageId stage, double end_s, double away_s) {
    streams_until_s_[stage] = end_s + std::max(kLeastPatienceS, 2 * away_s);
  }
  void note_batch_run(double start_s, double end_s) { rests_until_s_ = end_s + (end_s - start_s) / kStretch; }
  void forget(schedule::StageId stage) { streams_until_s_.erase(stage); }

  // When this stage's batch work may run next, if nothing else happens.
  [[nodiscard]] double turn_s(schedule::StageId stage) const {
    double turn_s = 0;
    for (const auto& [other, until_s] : streams_until_s_) {
      if (other != stage) turn_s = std::max(turn_s, std::min(until_s, rests_until_s_));
    }
    return turn_s;
  }

 private:
  static constexpr double kStretch = 0.12;  // Batch work may slow a stream by this fraction.
  // A stream is taken to go on for at least this long after its last run.
  static constexpr double kLeastPatienceS = 0.25;

  std::map<schedule::StageId, double> streams_until_s_;
  double rests_until_s_ = 0;
};

}  // namespace millrace::worker
