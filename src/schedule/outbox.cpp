#include "schedule/outbox.h"

#include <algorithm>
#include <utility>

namespace millrace::schedule {

void Outbox::add_pass(Sequence& sequence, PendingPass pending) {
  const Request& request = *sequence.request;
  Pass& pass = batch_.emplace_back();
  pass.sequence = sequence.id;
  pass.request = request.id;
  pass.position = pending.position;
  pass.drafts = static_cast<int>(pending.drafts.size());
  pass.count = pending.count + pass.drafts;
  if (pending.guess) {
    pass.tokens = {*pending.guess};
  } else if (!request.tokens.empty()) {
    const auto first = request.tokens.begin() + pending.position;
    pass.tokens.assign(first, first + pending.count);
  }
  pass.tokens.insert(pass.tokens.end(), pending.drafts.begin(), pending.drafts.end());
  pass.guessed = pending.guess.has_value();
  pass.guesses = pending.guesses;
  pass.samples = pending.samples;
  pass.run_ahead = pending.run_ahead;
  pass.opens = !std::exchange(sequence.opened, true);
  if (pass.opens && sequence.parent) pass.parent = sequence.parent->id;
  pass.route = sequence.route;
  if (ledger_.needs_snapshots && pass.drafts > 0)
    pass.snapshots[kDraftSnapshot] = sequence.snapshots[kDraftSnapshot] = pass.position;
  for (const SnapshotKind kind : {kBranchSnapshot, kPromptSnapshot}) {
    const int position = sequence.snapshots[kind];
    if (position >= pass.position && position < pass.position + pass.count) pass.snapshots[kind] = position;
  }
  saving_.add_saves(sequence, pending, pass);
  sequence.pending_passes.push_back(std::move(pending));
  batch_sequences_.push_back(&sequence);
}

void Outbox::send(Lane& lane) {
  const BatchId id = ++ledger_.counters.batches;
  int tokens = 0;
  for (const Pass& pass : batch_) tokens += pass.count;
  for (std::size_t i = 0; i < batch_.size(); ++i) {
    batch_[i].batch = id;
    batch_[i].batch_tokens = lane.sizes->loose ? 2 * tokens : tokens;
    // A lone stream that runs ahead does not count among the batches in flight, or a new prompt would wait
    // for all its steps. A guessed pass does not count either.
    PendingPass& pending = batch_sequences_[i]->pending_passes.back();
    if (!pending.guess && (pending.run_ahead == 0 || !lane.streams_run_alone()))
      pending.weight = static_cast<int>(std::int64_t{kBatchWeight} * batch_[i].count / tokens);
    lane.weight += pending.weight;
  }
  batch_sequences_.clear();

  const auto entry = [](const Pass& pass) { return pass.route->front().stage; };
  while (!batch_.empty()) {
    Dispatch message{entry(batch_.front())};
    const auto is_for_it = [&](const Pass& pass) { return entry(pass) == message.stage; };
    if (std::ranges::all_of(batch_, is_for_it)) {
      message.passes = std::exchange(batch_, {});
    } else {
      const auto others = std::stable_partition(batch_.begin(), batch_.end(), is_for_it);
      message.passes.assign(std::make_move_iterator(batch_.begin()), std::make_move_iterator(others));
      batch_.erase(batch_.begin(), others);
    }
    ledger_.actions.emplace_back(std::move(message));
  }
}

}  // namespace millrace::schedule
