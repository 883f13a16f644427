#pragma once

#include <map>
#include <mutex>

#include "worker/stage_runner.h"

namespace millrace::worker {

// Counts what each stage does, for the worker's Status messages. Any thread may use it.
class Meter {
 public:
  void record(StageId stage, const Run& run, double seconds);
  void set_used_blocks(StageId stage, int blocks);
  void forget(StageId stage);

  // Whether the next report would differ from the last one.
  [[nodiscard]] bool has_news() const;
  // Reports on every stage, and starts a new interval.
  std::vector<std::unique_ptr<wire::StageStatusT>> take_report();

 private:
  // The counters of one stage.
  struct Account {
    wire::StageStatusT status;
    std::map<StageId, std::uint64_t> sent_tokens;
    // The time that the latest runs should have taken, and the time that they took. Older runs fade out.
    double recent_expected_s = 0;
    double recent_actual_s = 0;
  };

  mutable std::mutex mutex_;
  std::map<StageId, Account> accounts_;
  bool has_news_ = true;
};

}  // namespace millrace::worker
