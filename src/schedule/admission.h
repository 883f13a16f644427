#pragma once

#include "schedule/turns.h"

namespace millrace::schedule {

// Decides which waiting request gets a route and its KV, and which sequence gives up blocks when they run
// out.
class Admission {
 public:
  Admission(Ledger& ledger, Sequences& sequences, Turns& turns)
      : ledger_(ledger), sequences_(sequences), turns_(turns) {}

  bool admit();  // True if any request got a route.
  void relieve(Lane& lane);

 private:
  bool admit(Request& request);
  bool take_over(Request& request, const PrefixCache::Match& match);
  [[nodiscard]] bool has_time(const Link& link, const Request& request) const;
  void pace_prompts(const Request& admitted);

  Ledger& ledger_;
  Sequences& sequences_;
  Turns& turns_;
};

}  // namespace millrace::schedule
