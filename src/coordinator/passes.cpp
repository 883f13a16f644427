#include "coordinator/passes.h"

#include "wire/segments.h"

namespace millrace::coordinator {

wire::BatchT batch_for(const schedule::Dispatch& dispatch) {
  wire::BatchT batch;
  batch.stage = dispatch.stage;
  for (const schedule::Pass& pass : dispatch.passes) {
    wire::PassT& sent = *batch.passes.emplace_back(std::make_unique<wire::PassT>());
    batch.tokens.insert(batch.tokens.end(), pass.tokens.begin(), pass.tokens.end());
    sent.sequence = pass.sequence;
    sent.position = pass.position;
    sent.count = pass.count;
    sent.batch_tokens = pass.batch_tokens;
    sent.samples = pass.samples;
    sent.drafts.assign(pass.tokens.end() - pass.drafts, pass.tokens.end());
    sent.run_ahead = pass.run_ahead;
    sent.guessed = pass.guessed;
    sent.guesses = pass.guesses;
    if (pass.snapshots != Snapshots{}) sent.snapshots.assign(pass.snapshots.begin(), pass.snapshots.end());
    sent.saves = wire::message_for(pass.saves);
    if (!pass.saves.empty()) sent.saved_request = pass.request;
    if (!pass.opens) continue;
    sent.opening = std::make_unique<wire::OpeningT>();
    sent.opening->request = pass.request;
    sent.opening->parent = pass.parent;
    for (const schedule::Hop& hop : *pass.route) sent.opening->route.emplace_back(hop.stage, hop.layer);
  }
  return batch;
}

schedule::PassDone pass_done_in(const wire::ResultT& result) {
  schedule::PassDone done{result.sequence, result.position, result.tokens, result.continues};
  for (const wire::Weighted& guess : result.guesses) done.guesses.push_back({guess.token(), guess.value()});
  done.guess_s = result.guess_s;
  return done;
}

}  // namespace millrace::coordinator
