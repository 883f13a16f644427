#include <algorithm>
#include <numeric>

#include "schedule/state.h"

namespace millrace::schedule {
namespace {

constexpr double kMostDraftCost = 0.6;
constexpr double kLeastDraftCost = 0.02;
// With snapshots, drafts also cost a copy of the state, and a second run of those before a rejected one.
constexpr double kSnapshotDraftFactor = 1.5;
constexpr double kLeastSnapshotDraftCost = 0.05;

constexpr int kMostDraftedStreams = 4;  // A drafter serves one after another.
constexpr int kMostGuessesAtOnce = 6;
constexpr int kMostChainedGuesses = 3;  // More would leave the first stage waiting for them.
constexpr double kLeastDraftGain = 1.03;
constexpr double kLeastChainChance = 0.15;  // A void pass can hold up the right one for a stage's time.
constexpr double kSureRepeat = 0.75;

}  // namespace

// Guesses take time and blocks, which requests that are waiting have more use for.
bool Scheduler::State::may_guess(const Lane& lane, const Request& request) const {
  return !request.lockstep && !request.claim.is_batch && lane.prefilling.empty() && lane.stalled.empty() &&
         waiting.empty();
}

bool Scheduler::State::may_draft(const Lane& lane, const Request& request) const {
  return may_guess(lane, request) && options.max_drafts > 0 && !request.tokens.empty() &&
         lane.sizes->draft_cost < kMostDraftCost;
}

double Scheduler::State::draft_cost(const Lane& lane) const {
  return needs_snapshots ? kSnapshotDraftFactor * std::max(lane.sizes->draft_cost, kLeastSnapshotDraftCost)
                         : std::max(lane.sizes->draft_cost, kLeastDraftCost);
}

// A state has only one snapshot to go back to.
bool Scheduler::State::chains(const Lane& lane) const { return lane.sizes->depth > 1 && !needs_snapshots; }

// How many to ask the drafter for at a time. With none, the stream may run ahead instead.
int Scheduler::State::guesses_worth_making(const Lane& lane, const Sequence& sequence) const {
  if (options.drafter == Drafter::kNone || counters.running > kMostDraftedStreams) return 0;
  const double mean = drafter_record.mean_odds();
  const std::vector odds(kMostGuessesAtOnce, mean);
  const double shortcut = sequence.shortcut_s / lane.sizes->loop_s;
  const double guess_cost = counters.running * drafter_record.guess_s() / lane.sizes->loop_s;
  if (options.drafter == Drafter::kModel && chains(lane)) {
    // Nothing waits for the drafter, which need only be ahead of the pipeline.
    if (mean * (1 - guess_cost) < shortcut + kLeastChainChance) return 0;
    return std::min(kMostChainedGuesses, 1 + drafts_worth_sending(odds, draft_cost(lane)).count);
  }
  const DraftChoice choice = drafts_worth_sending(odds, draft_cost(lane) + guess_cost);
  return choice.gain * (1 - shortcut) > kLeastDraftGain ? choice.count : 0;
}

void Scheduler::State::order_guesses(Request& request, int count) {
  actions.emplace_back(Draft{request.id, ++stamps, request.guesses.tokens(0, request.guesses.size()), count});
  request.guesses.order(stamps, request.length);
  request.ordered_at = request.length;
}

void Scheduler::State::on(const Drafted& event) {
  drafter_record.learn_time(event.guess_s);
  const auto found = requests.find(event.request);
  if (found == requests.end()) return;
  Request& request = found->second;
  if (!request.guesses.deliver(event, request.tokens, drafter_record)) return;
  request.drafter_failed = event.guesses.empty();
  if (request.sequence != nullptr && std::exchange(request.sequence->awaits_guesses, false))
    lanes[request.sequence->lane].ready.push_back(request.sequence);
}

// The guesses from `first` on that go into a pass that ends at them, with room for `most`.
std::vector<Token> Scheduler::State::take_drafts(const Lane& lane, Sequence& sequence, int first, int most) {
  Request& request = *sequence.request;
  const std::vector<double> odds = request.guesses.odds(drafter_record);
  int count = std::min({drafts_worth_sending(std::span(odds).subspan(first), draft_cost(lane)).count, most,
                        options.max_drafts, request.max_length - request.length - first - 1});
  if (count <= 0 || !grow(sequence, request.length + first + count)) count = 0;
  if (count > 0) request.undrafted = 0;
  counters.drafted_tokens += count;
  return request.guesses.tokens(first, count);
}

Scheduler::State::Drafting Scheduler::State::add_drafts(const Lane& lane, Sequence& sequence,
                                                        PendingPass& pending, int spare_tokens) {
  Request& request = *sequence.request;
  if (!may_draft(lane, request)) return Drafting::kOff;
  Guesses& guesses = request.guesses;
  const int wanted = request.drafter_failed ? 0 : guesses_worth_making(lane, sequence);
  if (options.drafts_repeats) {
    request.repeats.follow(request.tokens, request.prompt_length, odds);
    const std::vector<Guess> repeat = request.repeats.propose(request.tokens, odds);
    const double needed = wanted > 0 ? std::max(kSureRepeat, drafter_record.mean_odds()) : 0;
    const bool is_better = !repeat.empty() && repeat[0].confidence > needed;
    if (is_better || guesses.are_repeats())
      guesses.replace(std::span(repeat).first(is_better ? repeat.size() : 0), true);
  }
  if (options.drafter == Drafter::kMtp) pending.guesses = wanted;
  if (options.drafter == Drafter::kModel && wanted > 0 && guesses.size() == 0) {
    if (!guesses.is_ordered() && request.ordered_at != request.length) order_guesses(request, wanted);
    if (guesses.is_ordered() && !chains(lane)) return Drafting::kAwaited;
  }
  pending.drafts =
      take_drafts(lane, sequence, 0, std::min(spare_tokens, sequence.most_tokens) - pending.count);
  return wanted > 0 || !pending.drafts.empty() ? Drafting::kOn : Drafting::kOff;
}

// Sends a pass that starts with a guess behind those in flight, so that the stages which they have left work
// for the same stream. True if it did.
bool Scheduler::State::chain(Sequence& sequence) {
  Request& request = *sequence.request;
  Lane& lane = lanes[sequence.lane];
  if (sequence.phase != Sequence::Phase::kDecoding || sequence.pending_passes.empty() || !chains(lane) ||
      !may_draft(lane, request) || sequence.pending_passes.back().run_ahead > 0 ||
      !sequence.pending_passes.back().may_chain)
    return false;
  const PendingPass& last = sequence.pending_passes.back();
  const int position = last.position + last.count + static_cast<int>(last.drafts.size());
  const int sent = position - request.length;
  const std::vector<double> odds = request.guesses.odds(drafter_record);
  if (sent > std::ssize(odds) || position + 1 >= request.max_length) return false;
  const double chance = std::reduce(odds.begin(), odds.begin() + sent, 1.0, std::multiplies{});
  if (sent == std::ssize(odds)) {
    if (options.drafter != Drafter::kModel || request.drafter_failed || request.guesses.is_ordered() ||
        request.guesses.are_repeats() || chance * drafter_record.mean_odds() < kLeastChainChance)
      return false;
    if (const int wanted = guesses_worth_making(lane, sequence); wanted > 0) order_guesses(request, wanted);
    return false;
  }
  if (std::ssize(sequence.pending_passes) >= lane.sizes->depth || chance * odds[sent] < kLeastChainChance ||
      !grow(sequence, position + 1))
    return false;
  ++counters.drafted_tokens;
  add_pass(sequence, {.position = position,
                      .count = 1,
                      .guess = request.guesses.tokens(sent, 1)[0],
                      .drafts = take_drafts(lane, sequence, sent + 1, sequence.most_tokens - 1),
                      .guesses = last.guesses,
                      .samples = true,
                      .may_chain = true});
  send(lane);
  return true;
}

void Scheduler::State::chain_drafts() {
  if (counters.running > kMostDraftedStreams || !waiting.empty()) return;
  for (auto& [id, request] : requests) {
    while (request.sequence != nullptr && chain(*request.sequence)) continue;
  }
}

}  // namespace millrace::schedule
