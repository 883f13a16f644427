#pragma once

#include "schedule/books.h"

namespace millrace::schedule {

// Gathers the passes of one batch, and sends them to the first stages of their routes.
class Outbox {
 public:
  explicit Outbox(Books& books) : books_(books) {}

  [[nodiscard]] const std::vector<Pass>& passes() const { return batch_; }
  void reserve(std::size_t passes) { batch_.reserve(passes); }
  void add_pass(Sequence& sequence, PendingPass pending);
  void send(Lane& lane);

 private:
  Books& books_;
  std::vector<Pass> batch_;
  std::vector<Sequence*> batch_sequences_;  // Whose those are.
};

}  // namespace millrace::schedule
