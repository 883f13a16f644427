#pragma once

#include "schedule/saving.h"

namespace millrace::schedule {

// Gathers the passes of one batch, and sends them to the first stages of their routes.
class Outbox {
 public:
  Outbox(Ledger& ledger, Saving& saving) : ledger_(ledger), saving_(saving) {}

  [[nodiscard]] const std::vector<Pass>& passes() const { return batch_; }
  void reserve(std::size_t passes) { batch_.reserve(passes); }
  void add_pass(Sequence& sequence, PendingPass pending);
  void send(Lane& lane);

 private:
  Ledger& ledger_;
  Saving& saving_;
  std::vector<Pass> batch_;
  std::vector<Sequence*> batch_sequences_;  // The sequence of each pass in `batch_`.
};

}  // namespace millrace::schedule
