#pragma once

#include <functional>

#include "schedule/sequences.h"

namespace millrace::schedule {

// Makes batch work, and a user who asks for far more than another (a flood), give way. Their sequences are
// parked: they keep their KV, but batches are sized and filled as if they were not there.
class Turns {
 public:
  Turns(Ledger& ledger, Sequences& sequences) : ledger_(ledger), sequences_(sequences) {}

  void expect_more_like(Lane& lane, const Request& request, int prompt_tokens);
  void count_batch(Lane& lane);
  void give_way(Lane& lane);
  bool preempt_for(const Request& request, const std::function<bool(const Node*)>& is_short);

  [[nodiscard]] const Sequence* prompt_in_flood(const Lane& lane) const;
  [[nodiscard]] int flood_allowance(const Lane& lane) const;

 private:
  int batch_allowance(Lane& lane) const;

  Ledger& ledger_;
  Sequences& sequences_;
  // The mean time to first token of recent interactive requests, had each run alone.
  double usual_first_token_s_ = 0;
  // The seconds of batch work left in which batches stay small, in case another interactive request comes.
  double vigilant_s_ = 0;
  // The seconds of work left in which a flooding user's batches stay small, so that others get in.
  double flooded_s_ = 0;
  int flood_tokens_ = 0;  // The most tokens in a flooding user's batch while `flooded_s_` is above zero.
};

}  // namespace millrace::schedule
