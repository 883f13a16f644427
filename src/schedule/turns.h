#pragma once

#include <functional>

#include "schedule/sequences.h"

namespace millrace::schedule {

// Batch work, and a user who asks for far more than another, give way. Their sequences are parked: they keep
// their KV, but batches are sized and filled as if they were not there.
class Turns {
 public:
  Turns(Books& books, Sequences& sequences) : books_(books), sequences_(sequences) {}

  void expect_more_like(Lane& lane, const Request& request, int prompt_tokens);
  void count_batch(Lane& lane);
  void give_way(Lane& lane);
  bool preempt_for(const Request& request, const std::function<bool(const Node*)>& is_short);

  [[nodiscard]] const Sequence* prompt_in_flood(const Lane& lane) const;
  [[nodiscard]] int flood_allowance(const Lane& lane) const;

 private:
  int batch_allowance(Lane& lane) const;

  Books& books_;
  Sequences& sequences_;
  double usual_first_token_s_ = 0;  // Of recent interactive requests, had each been alone.
  double vigilant_s_ = 0;           // How much more batch work is done in the expectation of another.
  double flooded_s_ = 0;            // Likewise after a request that faced a flood,
  int flood_tokens_ = 0;            // whose batches are meanwhile of this size.
};

}  // namespace millrace::schedule
