#include "schedule/batcher.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace millrace::schedule {
namespace {

using Phase = Sequence::Phase;
using Drafting = Drafts::Drafting;

// The limit on the stretch of the inter-token latency, however many prompts wait for each stream.
constexpr double kMostStretch = 8;
constexpr double kLeastBudgetShare = 0.15;  // Smaller prefill chunks would only add passes.
constexpr double kSmoothingS = 0.25;  // The seconds by which a prompt may be delayed to keep batches equal.
// The limit on that smoothing delay, as a multiple of the inter-token latency.
constexpr double kMostSmoothingLoops = 4;
constexpr double kMostHurriedStretch = 24;
constexpr int kMostRerunTokens = 4;
// The least share of the inter-token latency that run-ahead must save for a stream that runs alone.
constexpr double kLeastShortcut = 0.005;
// The least share of the inter-token latency that run-ahead must save for a batch of streams.
constexpr double kLeastBatchShortcut = 0.08;
constexpr int kBatchStepsAhead = 4;

// All batches go round at the pace of the largest. So where each stream costs much, as with experts, the few
// streams that are left over from an even division among the batches in flight take turns to wait.
int decodes_per_batch(const Lane& lane) {
  const BatchSizes& sizes = *lane.sizes;
  const double even_share = static_cast<double>(lane.decoding) / sizes.batches_in_flight;
  const double whole = std::floor(even_share);
  if (whole >= 1 && whole < even_share && whole * (1 + sizes.decode_cost) > even_share)
    return static_cast<int>(whole);
  return static_cast<int>(std::max(std::ceil(even_share), even_share * sizes.decode_slack));
}

// Whether the lane has all its batches in flight. A batch whose routes differ comes back in parts, and stops
// counting when most of it is back.
bool is_full(const Lane& lane) {
  return 2 * lane.weight >= static_cast<std::int64_t>(2 * lane.sizes->batches_in_flight - 1) * kBatchWeight;
}

// Returns how many run-ahead steps to grant. They are few, because while a batch runs ahead no stream or
// prefill chunk can join it, and a repeat that starts is not drafted.
int steps_ahead(const Lane& lane, const Sequence& sequence) {
  const double saving = sequence.shortcut_s / lane.sizes->token_gap_s;
  if (lane.streams_run_alone()) return saving > kLeastShortcut ? 2 + sequence.request->undrafted / 3 : 0;
  return saving > kLeastBatchShortcut ? kBatchStepsAhead : 0;
}

}  // namespace

void Batcher::dispatch() {
  for (bool busy = true; busy;) {
    for (Lane& lane : ledger_.lanes) {
      admission_.relieve(lane);
      turns_.give_way(lane);
    }
    busy = admission_.admit();
    for (std::size_t i = 0; i < ledger_.lanes.size(); ++i) {
      Lane& lane = ledger_.lanes[i];
      if (busy) turns_.give_way(lane);
      if (lane.ready.empty() && lane.prefilling.empty()) continue;
      if (!std::exchange(lane.has_changed, false) && is_full(lane)) continue;
      choose_sizes(lane, ledger_.network.pipelines()[i].share);
      const Sequence* urgent = turns_.prompt_in_flood(lane);
      if (urgent != nullptr ? std::ssize(urgent->pending_passes) >= lane.sizes->batches_in_flight
                            : is_full(lane))
        continue;
      lane.has_changed = true;
      lane.allot();
      if (!lane.prefilling.empty()) admission_.admit();
      busy |= send_batch(lane);
    }
  }
  drafts_.chain_drafts();
}

void Batcher::choose_sizes(Lane& lane, double share) {
  Demand demand{lane.decoding, static_cast<int>(lane.context / std::max(1, lane.decoding))};
  if (const int most = turns_.flood_allowance(lane); most <= kMaxStageSequences) {
    // Only as many of these short batches are in flight as keep the stages busy. More would queue in front of
    // the next prompt.
    auto sizes = std::make_shared<BatchSizes>(*lane.sizer.prefill_sizes(demand.context, most));
    sizes->chunk_tokens = most;
    sizes->allowance.clear();
    lane.sizes = std::move(sizes);
    return;
  }
  if (lane.prefilling.empty()) {
    // Lowering the number of batches in flight while prefill chunks are out would make decodes wait until the
    // chunks are back.
    const auto sizes = lane.sizer.sizes(demand, 0);
    if (lane.chunks == 0 || sizes->batches_in_flight >= lane.sizes->batches_in_flight) lane.sizes = sizes;
    return;
  }

  demand.position = lane.prefilling.front()->sent;
  if (lane.prefilling.front()->request->claim.is_batch && lane.batch_tokens <= kMaxStageSequences) {
    lane.sizes = lane.sizer.sizes(demand, std::max(1, lane.batch_tokens - lane.decoding_batch));
    return;
  }
  if (const Sequence* urgent = turns_.prompt_in_flood(lane); urgent != nullptr && lane.ready.empty()) {
    lane.sizes =
        lane.sizer.prefill_sizes(demand.position, urgent->request->length - urgent->request->cached_tokens);
    return;
  }
  double pending = share * static_cast<double>(ledger_.waiting.tokens());
  for (const Sequence* sequence : lane.prefilling) pending += sequence->unsent();
  lane.peak_pending = std::max(lane.peak_pending, pending);
  if (lane.decoding == 0) {
    lane.sizes = lane.sizer.prefill_sizes(demand.position, lane.peak_pending);
    return;
  }

  // Small prefill chunks of an expert model read the experts again and again. That delays the prompt, and
  // takes more from the other streams in all than a few long gaps do.
  if (const auto sizes = lane.sizer.large_chunk_sizes(demand)) {
    lane.sizes = sizes;
    return;
  }

  // Prompts get the time that `max_stretch` allows, or their fair part once they outnumber the streams.
  const double usual = lane.sizer.prompt_budget(demand, ledger_.options.max_stretch);
  const double prompts =
      static_cast<double>(lane.prefilling.size()) + share * static_cast<double>(ledger_.waiting.size());
  const double fair_stretch = std::min(kMostStretch, std::floor(1 + prompts / lane.decoding));
  double tokens =
      fair_stretch > ledger_.options.max_stretch ? lane.sizer.prompt_budget(demand, fair_stretch) : usual;

  // Unequal batches leave stages idle. So feed prompts no faster than ending requests free KV for them, and
  // spread a small amount of work over whole rounds of batches, instead of sending it in one heavy batch.
  double even = ledger_.waiting.empty() ? tokens : usual * std::max(lane.kv_room, std::sqrt(lane.kv_room));
  const auto bare = lane.sizer.sizes(demand, 0);
  if (bare->batches_in_flight > 1) {
    const bool saturated = lane.decoding >= 2 * bare->batches_in_flight;
    const double loops =
        saturated ? std::clamp(kSmoothingS / bare->token_gap_s, 1.0, kMostSmoothingLoops) : 1;
    even = std::min(even, lane.peak_pending / loops);
  }
  tokens = std::min(tokens, std::max(even, kLeastBudgetShare * usual));

  // The user of a long prompt waits with nothing to read, so the prompt is hurried. The streams must give it
  // the same time in all however it is chunked, and less with large chunks.
  if (ledger_.waiting.empty() &&
      lane.prefilling.front()->request->length * lane.sizer.lone_token_s(demand.position) > kLongPromptS)
    tokens = std::max(tokens, lane.sizer.hurried_budget(demand, kMostHurriedStretch));
  lane.sizes = lane.sizer.sizes(demand, tokens);
}

// True if anything changed.
bool Batcher::send_batch(Lane& lane) {
  const BatchLimits& limits = lane.sizer.limits();
  const int quota = std::min({decodes_per_batch(lane), limits.decodes, limits.tokens});
  int spare_tokens = std::min(limits.tokens, turns_.flood_allowance(lane));
  bool changed = false;
  outbox_.reserve(quota + lane.prefilling.size());
  while (!lane.ready.empty() && std::ssize(outbox_.passes()) < quota && spare_tokens > 0) {
    Sequence& sequence = *lane.ready.front();
    lane.ready.pop_front();
    changed = true;
    if (add_decode(lane, sequence, spare_tokens)) spare_tokens -= outbox_.passes().back().count;
  }

  for (Sequence* sequence : lane.prefilling) {
    for (Resource* resource : sequence->branches) resource->allotted = 0;
    const int tokens = std::min(sequence->chunk, spare_tokens);
    if (tokens <= 0) continue;
    const bool last = sequence->sent + tokens == sequence->request->length;
    outbox_.add_pass(*sequence,
                     {.position = sequence->sent, .count = tokens, .samples = last, .chunk = true});
    if (last) sequence->phase = Phase::kPrefilled;
    sequence->sent += tokens;
    spare_tokens -= tokens;
    ledger_.counters.prompt_tokens += tokens;
    ledger_.waiting.charge(sequence->request->claim, tokens);
    ++lane.chunks;
  }
  std::erase_if(lane.prefilling,
                [](const Sequence* sequence) { return sequence->phase != Phase::kPrefilling; });
  lane.allot();

  if (outbox_.passes().empty()) return changed;
  turns_.count_batch(lane);
  outbox_.send(lane);
  return true;
}

bool Batcher::add_decode(Lane& lane, Sequence& sequence, int spare_tokens) {
  Request& request = *sequence.request;
  if (!sequences_.grow(sequence, request.length)) {
    lane.stalled[request.arrival] = &sequence;
    return false;
  }
  PendingPass pending{.position = request.length - 1, .count = 1, .samples = true};
  if (sequence.overshot) {
    // The tokens that were accepted run again, along with the new one.
    pending.position = sequence.snapshots[kDraftSnapshot];
    pending.count = request.length - pending.position;
  }
  // Drafts on a pass that reruns tokens keep the old snapshot, so each further miss makes the next rerun
  // longer.
  const Drafting drafting = pending.count <= kMostRerunTokens
                                ? drafts_.add_drafts(lane, sequence, pending, spare_tokens)
                                : Drafting::kOff;
  sequence.awaits_guesses = drafting == Drafting::kAwaited;
  if (sequence.awaits_guesses) return false;
  pending.may_chain = drafting == Drafting::kOn;
  if (drafting == Drafting::kOff && !sequence.overshot && drafts_.may_guess(lane, request) &&
      turns_.flood_allowance(lane) > kMaxStageSequences) {
    const int steps = std::min({ledger_.options.max_run_ahead, request.max_length - request.length - 1,
                                steps_ahead(lane, sequence)});
    if (sequences_.grow(sequence, request.length + steps)) pending.run_ahead = steps;
  }
  outbox_.add_pass(sequence, std::move(pending));
  return true;
}

}  // namespace millrace::schedule
