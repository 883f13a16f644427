#include "schedule/drafts.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace millrace::schedule {
namespace {

constexpr double kMostDraftCost = 0.6;
constexpr double kLeastDraftCost = 0.02;
// With snapshots, drafts also cost a copy of the state, and a second run of the tokens before a rejected
// draft.
constexpr double kSnapshotDraftFactor = 1.5;
constexpr double kLeastSnapshotDraftCost = 0.05;

// A drafter serves streams one after another, so it can keep up with only a few.
constexpr int kMostDraftedStreams = 4;
constexpr int kMostGuessesAtOnce = 6;
constexpr int kDrafterRestTokens = 16;  // A draft model that gave nothing may be loading or starting again.
constexpr int kMostChainedGuesses = 3;  // More draft tokens would leave the first stage waiting for them.
constexpr double kLeastDraftGain = 1.03;
constexpr double kLeastChainChance = 0.15;  // A void pass can hold up the right one for a stage's time.
constexpr double kSureRepeat = 0.75;

}  // namespace

// Drafts and run-ahead take time and KV blocks, which waiting requests have more use for.
bool Drafts::may_guess(const Lane& lane, const Request& request) const {
  return !request.lockstep && !request.claim.is_batch && lane.prefilling.empty() && lane.stalled.empty() &&
         ledger_.waiting.empty();
}

bool Drafts::may_draft(const Lane& lane, const Request& request) const {
  return may_guess(lane, request) && ledger_.options.max_drafts > 0 && !request.tokens.empty() &&
         lane.sizes->draft_cost < kMostDraftCost;
}

double Drafts::draft_cost(const Lane& lane) const {
  return ledger_.needs_snapshots
             ? kSnapshotDraftFactor * std::max(lane.sizes->draft_cost, kLeastSnapshotDraftCost)
             : std::max(lane.sizes->draft_cost, kLeastDraftCost);
}

// Whether guessed passes may follow a pass in flight. A model that needs snapshots allows none, because it
// has only one snapshot to go back to.
bool Drafts::chains(const Lane& lane) const { return lane.sizes->depth > 1 && !ledger_.needs_snapshots; }

// Returns how many draft tokens to ask the drafter for at a time. With none, the stream may run ahead
// instead.
int Drafts::guesses_worth_making(const Lane& lane, const Sequence& sequence) const {
  if (ledger_.options.drafter == Drafter::kNone || ledger_.counters.running > kMostDraftedStreams) return 0;
  const double mean = drafter_record_.mean_odds();
  const std::vector odds(kMostGuessesAtOnce, mean);
  const double shortcut = sequence.shortcut_s / lane.sizes->token_gap_s;
  const double guess_cost = ledger_.counters.running * drafter_record_.guess_s() / lane.sizes->token_gap_s;
  if (ledger_.options.drafter == Drafter::kModel && chains(lane)) {
    // Nothing waits for the drafter, which need only be ahead of the pipeline.
    if (mean * (1 - guess_cost) < shortcut + kLeastChainChance) return 0;
    return std::min(kMostChainedGuesses, 1 + drafts_worth_sending(odds, draft_cost(lane)).count);
  }
  const DraftChoice choice = drafts_worth_sending(odds, draft_cost(lane) + guess_cost);
  return choice.gain * (1 - shortcut) > kLeastDraftGain ? choice.count : 0;
}

void Drafts::order_guesses(Request& request, int count) {
  ledger_.actions.emplace_back(
      Draft{request.id, ++ledger_.stamps, request.guesses.tokens(0, request.guesses.size()), count});
  request.guesses.order(ledger_.stamps, request.length);
  request.ordered_at = request.length;
}

void Drafts::on(const Drafted& event) {
  drafter_record_.learn_time(event.guess_s);
  const auto found = ledger_.requests.find(event.request);
  if (found == ledger_.requests.end()) return;
  Request& request = found->second;
  if (!request.guesses.deliver(event, request.tokens, drafter_record_)) return;
  if (event.guesses.empty()) request.drafter_rests_until = request.length + kDrafterRestTokens;
  if (request.sequence != nullptr && std::exchange(request.sequence->awaits_guesses, false))
    ledger_.lanes[request.sequence->lane].ready.push_back(request.sequence);
}

// Returns the draft tokens, from index `first` on, that are worth adding to the end of a pass with room for
// `most` of them.
std::vector<Token> Drafts::take_drafts(const Lane& lane, Sequence& sequence, int first, int most) {
  Request& request = *sequence.request;
  const std::vector<double> odds = request.guesses.odds(drafter_record_);
  int count = std::min({drafts_worth_sending(std::span(odds).subspan(first), draft_cost(lane)).count, most,
                        ledger_.options.max_drafts, request.max_length - request.length - first - 1});
  if (count <= 0 || !sequences_.grow(sequence, request.length + first + count)) count = 0;
  if (count > 0) request.undrafted = 0;
  ledger_.counters.drafted_tokens += count;
  return request.guesses.tokens(first, count);
}

Drafts::Drafting Drafts::add_drafts(const Lane& lane, Sequence& sequence, PendingPass& pending,
                                    int spare_tokens) {
  Request& request = *sequence.request;
  if (!may_draft(lane, request)) return Drafting::kOff;
  Guesses& guesses = request.guesses;
  const int wanted = request.length < request.drafter_rests_until ? 0 : guesses_worth_making(lane, sequence);
  if (ledger_.options.drafts_repeats) {
    request.repeats.follow(request.tokens, request.prompt_length, repeat_odds_);
    const std::vector<Guess> repeat = request.repeats.propose(request.tokens, repeat_odds_);
    const double needed = wanted > 0 ? std::max(kSureRepeat, drafter_record_.mean_odds()) : 0;
    const bool is_better = !repeat.empty() && repeat[0].confidence > needed;
    if (is_better || guesses.are_repeats())
      guesses.replace(std::span(repeat).first(is_better ? repeat.size() : 0), true);
  }
  if (ledger_.options.drafter == Drafter::kMtp) pending.guesses = wanted;
  if (ledger_.options.drafter == Drafter::kModel && wanted > 0 && guesses.size() == 0) {
    if (!guesses.is_ordered() && request.ordered_at != request.length) order_guesses(request, wanted);
    if (guesses.is_ordered() && !chains(lane)) return Drafting::kAwaited;
  }
  pending.drafts =
      take_drafts(lane, sequence, 0, std::min(spare_tokens, sequence.most_tokens) - pending.count);
  return wanted > 0 || !pending.drafts.empty() ? Drafting::kOn : Drafting::kOff;
}

// Sends a pass that starts with a draft token behind the passes in flight, so that the stages which those
// passes have left work for the same stream. Returns true if a pass was sent.
bool Drafts::chain(Sequence& sequence) {
  Request& request = *sequence.request;
  Lane& lane = ledger_.lanes[sequence.lane];
  if (sequence.phase != Sequence::Phase::kDecoding || sequence.pending_passes.empty() || !chains(lane) ||
      !may_draft(lane, request) || sequence.pending_passes.back().run_ahead > 0 ||
      !sequence.pending_passes.back().may_chain)
    return false;
  const PendingPass& last = sequence.pending_passes.back();
  const int position = last.position + last.count + static_cast<int>(last.drafts.size());
  const int sent = position - request.length;
  const std::vector<double> odds = request.guesses.odds(drafter_record_);
  if (sent > std::ssize(odds) || position + 1 >= request.max_length) return false;
  const double chance = std::reduce(odds.begin(), odds.begin() + sent, 1.0, std::multiplies{});
  if (sent == std::ssize(odds)) {
    if (ledger_.options.drafter != Drafter::kModel || request.length < request.drafter_rests_until ||
        request.guesses.is_ordered() || request.guesses.are_repeats() ||
        chance * drafter_record_.mean_odds() < kLeastChainChance)
      return false;
    if (const int wanted = guesses_worth_making(lane, sequence); wanted > 0) order_guesses(request, wanted);
    return false;
  }
  if (std::ssize(sequence.pending_passes) >= lane.sizes->depth || chance * odds[sent] < kLeastChainChance ||
      !sequences_.grow(sequence, position + 1))
    return false;
  ++ledger_.counters.drafted_tokens;
  outbox_.add_pass(sequence, {.position = position,
                              .count = 1,
                              .guess = request.guesses.tokens(sent, 1)[0],
                              .drafts = take_drafts(lane, sequence, sent + 1, sequence.most_tokens - 1),
                              .guesses = last.guesses,
                              .samples = true,
                              .may_chain = true});
  outbox_.send(lane);
  return true;
}

void Drafts::chain_drafts() {
  if (ledger_.counters.running > kMostDraftedStreams || !ledger_.waiting.empty()) return;
  for (auto& [id, request] : ledger_.requests) {
    while (request.sequence != nullptr && chain(*request.sequence)) continue;
  }
}

}  // namespace millrace::schedule
