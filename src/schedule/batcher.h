#pragma once

#include "schedule/admission.h"
#include "schedule/drafts.h"

namespace millrace::schedule {

// Keeps the right number of batches in flight in each pipeline, and fills them with decodes and prefill
// chunks.
class Batcher {
 public:
  Batcher(Ledger& ledger, Sequences& sequences, const Saving& saving, Drafts& drafts, Outbox& outbox)
      : ledger_(ledger),
        sequences_(sequences),
        drafts_(drafts),
        outbox_(outbox),
        turns_(ledger, sequences),
        admission_(ledger, sequences, saving, turns_) {}

  void dispatch();

 private:
  void choose_sizes(Lane& lane, double share);
  bool send_batch(Lane& lane);
  bool add_decode(Lane& lane, Sequence& sequence, int spare_tokens);

  Ledger& ledger_;
  Sequences& sequences_;
  Drafts& drafts_;
  Outbox& outbox_;
  Turns turns_;
  Admission admission_;
};

}  // namespace millrace::schedule
