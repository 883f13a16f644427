#pragma once

#include "schedule/outbox.h"
#include "schedule/sequences.h"

namespace millrace::schedule {

// Decides which draft tokens go into a stream's passes, and asks the drafter for more.
class Drafts {
 public:
  enum class Drafting { kOff, kOn, kAwaited };

  Drafts(Ledger& ledger, Sequences& sequences, Outbox& outbox)
      : ledger_(ledger), sequences_(sequences), outbox_(outbox) {}

  [[nodiscard]] DrafterRecord& record() { return drafter_record_; }
  void on(const Drafted& event);
  [[nodiscard]] bool may_guess(const Lane& lane, const Request& request) const;
  Drafting add_drafts(const Lane& lane, Sequence& sequence, PendingPass& pending, int spare_tokens);
  void chain_drafts();

 private:
  [[nodiscard]] bool may_draft(const Lane& lane, const Request& request) const;
  [[nodiscard]] double draft_cost(const Lane& lane) const;
  [[nodiscard]] bool chains(const Lane& lane) const;
  [[nodiscard]] int guesses_worth_making(const Lane& lane, const Sequence& sequence) const;
  void order_guesses(Request& request, int count);
  std::vector<Token> take_drafts(const Lane& lane, Sequence& sequence, int first, int most);
  bool chain(Sequence& sequence);

  Ledger& ledger_;
  Sequences& sequences_;
  Outbox& outbox_;
  RepeatOdds repeat_odds_;
  DrafterRecord drafter_record_;
};

}  // namespace millrace::schedule
