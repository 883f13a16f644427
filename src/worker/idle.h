#pragma once

#include <memory>
#include <optional>
#include <queue>

#include "millrace/stage.h"
#include "worker/options.h"

namespace millrace::worker {

// Offers the compute thread's waits to `millrace harvest` as bubbles, each with the best estimate of its
// length. Does nothing without Options::harvest. Only activity() may be called from another thread.
class IdleTime {
 public:
  explicit IdleTime(const Options& options);

  // A batch just left, and its sequences took `away_s` to come back last time.
  void expect_return(double away_s);

  // Starts a bubble. If no request passes through this worker, the bubble has no expected end.
  void begin(bool has_requests);
  void end();

  [[nodiscard]] harvest::StageActivity activity() const;

 private:
  std::unique_ptr<harvest::Stage> stage_;
  std::priority_queue<double, std::vector<double>, std::greater<>> due_s_;
};

}  // namespace millrace::worker
