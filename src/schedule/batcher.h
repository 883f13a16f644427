#pragma once

#include "schedule/admission.h"
#include "schedule/drafts.h"

namespace millrace::schedule {

// Keeps each pipeline's window full, with batches of decodes and slices of prompts.
class Batcher {
 public:
  Batcher(Books& books, Sequences& sequences, Drafts& drafts, Outbox& outbox)
      : books_(books),
        sequences_(sequences),
        drafts_(drafts),
        outbox_(outbox),
        turns_(books, sequences),
        admission_(books, sequences, turns_) {}

  void dispatch();

 private:
  void choose_sizes(Lane& lane, double share);
  bool send_batch(Lane& lane);
  bool add_decode(Lane& lane, Sequence& sequence, int spare_tokens);

  Books& books_;
  Sequences& sequences_;
  Drafts& drafts_;
  Outbox& outbox_;
  Turns turns_;
  Admission admission_;
};

}  // namespace millrace::schedule
