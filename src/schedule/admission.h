#pragma once

#include "schedule/turns.h"

namespace millrace::schedule {

// Decides which waiting request gets a route and its KV, and which sequence gives up blocks when they run
// out.
class Admission {
 public:
  Admission(Ledger& ledger, Sequences& sequences, const Saving& saving, Turns& turns)
      : ledger_(ledger), sequences_(sequences), saving_(saving), turns_(turns) {}

  bool admit();  // True if any request got a route.
  void relieve(Lane& lane);

 private:
  bool admit(Request& request);
  bool admit_anywhere(Request& request, const std::vector<PrefixCache::Match>& forks,
                      std::vector<Segment> stored);
  [[nodiscard]] std::vector<PrefixCache::Match> find_prefixes(const Request& request) const;
  [[nodiscard]] bool has_room(const Request& request, const Node& node, int blocks) const;
  [[nodiscard]] bool can_fork(const Request& request, const PrefixCache::Match& match) const;
  [[nodiscard]] bool can_take_over(const Request& request, const PrefixCache::Match& match) const;
  [[nodiscard]] bool has_time(const Link& link, const Request& request) const;
  void pace_prompts(const Request& admitted);

  Ledger& ledger_;
  Sequences& sequences_;
  const Saving& saving_;
  Turns& turns_;
};

}  // namespace millrace::schedule
