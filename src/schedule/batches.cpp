#include <algorithm>
#include <cmath>
#include <utility>

#include "schedule/state.h"

namespace millrace::schedule {
namespace {

using Phase = Sequence::Phase;

constexpr double kMostStretch = 8;          // However many requests wait for each that decodes.
constexpr double kLeastBudgetShare = 0.15;  // Smaller slices would only add passes.
constexpr double kSmoothingS = 0.25;        // What a prompt may be delayed to keep batches equal,
constexpr double kMostSmoothingLoops = 4;   // unless that is more than this many loops.
constexpr double kLongPromptS = 2;
constexpr double kMostHurriedStretch = 24;
constexpr std::size_t kMostOvertaking = 4;
constexpr int kMostRerunTokens = 4;
constexpr double kLeastShortcut = 0.005;      // As a share of the loop: for one stream,
constexpr double kLeastBatchShortcut = 0.08;  // and for a batch of them.
constexpr int kBatchStepsAhead = 4;

int allowance(const BatchSizes& sizes, const Resource& resource) {
  return sizes.allowance.empty() ? sizes.slice_tokens : sizes.allowance[resource.index];
}

int unsent(const Sequence& sequence) { return sequence.request->length - sequence.sent; }

// A prompt need not wait for a far longer one that has seconds to go.
bool may_overtake(const Lane& lane, int prompt_tokens) {
  const BatchSizes& sizes = *lane.sizes;
  const int ahead = unsent(*lane.prefilling.front());
  return prompt_tokens <= ahead / 4 &&
         ahead * sizes.loop_s > kLongPromptS * sizes.slice_tokens * sizes.window;
}

// All batches go round at the pace of the largest. So where each stream costs much, as with experts, it is
// better that the few which the window does not divide take turns to wait.
int decodes_per_batch(const Lane& lane) {
  const BatchSizes& sizes = *lane.sizes;
  const double even_share = static_cast<double>(lane.decoding) / sizes.window;
  const double whole = std::floor(even_share);
  if (whole >= 1 && whole < even_share && whole * (1 + sizes.decode_cost) > even_share)
    return static_cast<int>(whole);
  return static_cast<int>(std::max(std::ceil(even_share), even_share * sizes.decode_slack));
}

// A batch whose routes differ comes back in parts; its place is free when most of it is back.
bool is_full(const Lane& lane) {
  return 2 * lane.weight >= static_cast<std::int64_t>(2 * lane.sizes->window - 1) * kBatchWeight;
}

bool streams_run_alone(const Lane& lane) { return lane.decoding <= lane.sizes->window; }

// While a batch runs ahead no stream or slice can join it, and a repeat that starts is not drafted.
int steps_ahead(const Lane& lane, const Sequence& sequence) {
  const double saving = sequence.shortcut_s / lane.sizes->loop_s;
  if (streams_run_alone(lane)) return saving > kLeastShortcut ? 2 + sequence.request->undrafted / 3 : 0;
  return saving > kLeastBatchShortcut ? kBatchStepsAhead : 0;
}

}  // namespace

void Scheduler::State::dispatch() {
  for (bool busy = true; busy;) {
    for (Lane& lane : lanes) {
      relieve(lane);
      give_way(lane);
    }
    busy = admit();
    for (std::size_t i = 0; i < lanes.size(); ++i) {
      Lane& lane = lanes[i];
      if (busy) give_way(lane);
      if (lane.ready.empty() && lane.prefilling.empty()) continue;
      if (!std::exchange(lane.has_changed, false) && is_full(lane)) continue;
      choose_sizes(lane, network.pipelines()[i].share);
      const Sequence* urgent = prompt_in_flood(lane);
      if (urgent != nullptr ? std::ssize(urgent->pending_passes) >= lane.sizes->window : is_full(lane))
        continue;
      lane.has_changed = true;
      allot(lane);
      if (!lane.prefilling.empty()) admit();
      busy |= send_batch(lane);
    }
  }
  chain_drafts();
}

void Scheduler::State::choose_sizes(Lane& lane, double share) {
  Demand demand{lane.decoding, static_cast<int>(lane.context / std::max(1, lane.decoding))};
  if (const int most = flood_allowance(lane); most <= kMaxStageSequences) {
    // No more of these short batches than keep the stages busy, or they would queue in front of the next
    // prompt.
    auto sizes = std::make_shared<BatchSizes>(*lane.sizer.prefill_sizes(demand.context, most));
    sizes->slice_tokens = most;
    sizes->allowance.clear();
    lane.sizes = std::move(sizes);
    return;
  }
  if (lane.prefilling.empty()) {
    // Narrowing the window under slices in flight would make decodes wait until those are back.
    const auto sizes = lane.sizer.sizes(demand, 0);
    if (lane.slices == 0 || sizes->window >= lane.sizes->window) lane.sizes = sizes;
    return;
  }

  demand.position = lane.prefilling.front()->sent;
  if (lane.prefilling.front()->request->claim.is_batch && lane.batch_tokens <= kMaxStageSequences) {
    lane.sizes = lane.sizer.sizes(demand, std::max(1, lane.batch_tokens - lane.decoding_batch));
    return;
  }
  if (const Sequence* urgent = prompt_in_flood(lane); urgent != nullptr && lane.ready.empty()) {
    lane.sizes =
        lane.sizer.prefill_sizes(demand.position, urgent->request->length - urgent->request->cached_tokens);
    return;
  }
  double pending = share * static_cast<double>(waiting.tokens());
  for (const Sequence* sequence : lane.prefilling) pending += unsent(*sequence);
  lane.peak_pending = std::max(lane.peak_pending, pending);
  if (lane.decoding == 0) {
    lane.sizes = lane.sizer.prefill_sizes(demand.position, lane.peak_pending);
    return;
  }

  // Small slices of an expert model read the experts again and again. That delays the prompt, and takes more
  // from the other streams in all than a few long gaps do.
  if (const auto sizes = lane.sizer.large_slice_sizes(demand)) {
    lane.sizes = sizes;
    return;
  }

  // Prompts get the time that `max_stretch` allows, or their fair part once they outnumber the streams.
  const double usual = lane.sizer.prompt_budget(demand, options.max_stretch);
  const double prompts =
      static_cast<double>(lane.prefilling.size()) + share * static_cast<double>(waiting.size());
  const double fair_stretch = std::min(kMostStretch, std::floor(1 + prompts / lane.decoding));
  double tokens = fair_stretch > options.max_stretch ? lane.sizer.prompt_budget(demand, fair_stretch) : usual;

  // Unequal batches leave stages idle. So feed prompts no faster than endings free KV for them, and spread a
  // small amount of work over whole loops, instead of sending it in one heavy batch.
  double even = waiting.empty() ? tokens : usual * std::max(lane.kv_room, std::sqrt(lane.kv_room));
  const auto bare = lane.sizer.sizes(demand, 0);
  if (bare->window > 1) {
    const bool saturated = lane.decoding >= 2 * bare->window;
    const double loops = saturated ? std::clamp(kSmoothingS / bare->loop_s, 1.0, kMostSmoothingLoops) : 1;
    even = std::min(even, lane.peak_pending / loops);
  }
  tokens = std::min(tokens, std::max(even, kLeastBudgetShare * usual));

  // Someone waits for a long prompt with nothing to read. The streams must give it the same time in all
  // however it is sliced, and less with large slices.
  if (waiting.empty() &&
      lane.prefilling.front()->request->length * lane.sizer.lone_token_s(demand.position) > kLongPromptS)
    tokens = std::max(tokens, lane.sizer.hurried_budget(demand, kMostHurriedStretch));
  lane.sizes = lane.sizer.sizes(demand, tokens);
}

// Shares out the next batch's slice among the prompts, the oldest first; but those that may overtake the
// oldest have first call on half of it.
void Scheduler::State::allot(Lane& lane) {
  const BatchSizes& sizes = *lane.sizes;
  for (Sequence* sequence : lane.prefilling) {
    sequence->slice = 0;
    for (Resource* resource : sequence->branches) resource->allotted = 0;
  }
  int allotted = 0;
  const auto give = [&](Sequence& sequence, int parts) {
    int tokens = std::min(std::min(unsent(sequence), sequence.most_tokens) - sequence.slice,
                          sizes.slice_tokens / parts - allotted);
    for (const Resource* resource : sequence.branches) {
      tokens = std::min(tokens, allowance(sizes, *resource) / parts - resource->allotted);
    }
    for (Resource* resource : sequence.branches) resource->allotted += tokens;
    sequence.slice += tokens;
    allotted += tokens;
  };
  for (Sequence* sequence : lane.prefilling) {
    if (may_overtake(lane, unsent(*sequence))) give(*sequence, 2);
  }
  for (Sequence* sequence : lane.prefilling) give(*sequence, 1);
  lane.spare_tokens = sizes.slice_tokens - allotted;
}

// Whether one more prompt over this link would get a part of the next batch. Requests stay unrouted until
// then, so each goes where there is time for it when its turn comes.
bool Scheduler::State::has_time(const Link& link, const Request& request) const {
  if (!link.to) return true;
  const Lane& lane = lanes[link.to->pipeline];
  const auto gives_way = [&](const Sequence* other) {
    return waiting.outranks(request.claim, other->request->claim);
  };
  if (std::ranges::all_of(lane.prefilling, gives_way)) return true;
  const auto presses = [&](const Sequence* other) {
    return waiting.outranks(other->request->claim, request.claim);
  };
  if (std::ranges::any_of(lane.prefilling, presses)) return false;
  if (lane.prefilling.size() <= kMostOvertaking && may_overtake(lane, request.length)) return true;
  const auto is_free = [&](const Resource& resource) {
    return resource.allotted == 0 || resource.allotted < allowance(*lane.sizes, resource);
  };
  return lane.spare_tokens > 0 && is_free(link) && is_free(*link.to);
}

// True if anything changed.
bool Scheduler::State::send_batch(Lane& lane) {
  const BatchLimits& limits = lane.sizer.limits();
  const int quota = std::min({decodes_per_batch(lane), limits.decodes, limits.tokens});
  int spare_tokens = std::min(limits.tokens, flood_allowance(lane));
  bool changed = false;
  batch.reserve(quota + lane.prefilling.size());
  while (!lane.ready.empty() && std::ssize(batch) < quota && spare_tokens > 0) {
    Sequence& sequence = *lane.ready.front();
    lane.ready.pop_front();
    changed = true;
    if (add_decode(lane, sequence, spare_tokens)) spare_tokens -= batch.back().count;
  }

  for (Sequence* sequence : lane.prefilling) {
    for (Resource* resource : sequence->branches) resource->allotted = 0;
    const int tokens = std::min(sequence->slice, spare_tokens);
    if (tokens <= 0) continue;
    const bool last = sequence->sent + tokens == sequence->request->length;
    add_pass(*sequence, {.position = sequence->sent, .count = tokens, .samples = last, .slice = true});
    if (last) sequence->phase = Phase::kPrefilled;
    sequence->sent += tokens;
    spare_tokens -= tokens;
    counters.prompt_tokens += tokens;
    waiting.charge(sequence->request->claim, tokens);
    ++lane.slices;
  }
  std::erase_if(lane.prefilling,
                [](const Sequence* sequence) { return sequence->phase != Phase::kPrefilling; });
  allot(lane);

  if (batch.empty()) return changed;
  flooded_s -= lane.sizes->loop_s / lane.sizes->window;
  if (waiting.open_interactive() == 0) vigilant_s -= lane.sizes->loop_s / lane.sizes->window;
  send(lane);
  return true;
}

bool Scheduler::State::add_decode(Lane& lane, Sequence& sequence, int spare_tokens) {
  Request& request = *sequence.request;
  if (!grow(sequence, request.length)) {
    lane.stalled[request.arrival] = &sequence;
    return false;
  }
  PendingPass pending{.position = request.length - 1, .count = 1, .samples = true};
  if (sequence.overshot) {
    // The tokens that were accepted run again, along with the new one.
    pending.position = sequence.snapshots[kDraftSnapshot];
    pending.count = request.length - pending.position;
  }
  // Drafts on such a pass keep its snapshot, so each further miss makes the next one longer.
  const Drafting drafting =
      pending.count <= kMostRerunTokens ? add_drafts(lane, sequence, pending, spare_tokens) : Drafting::kOff;
  sequence.awaits_guesses = drafting == Drafting::kAwaited;
  if (sequence.awaits_guesses) return false;
  pending.may_chain = drafting == Drafting::kOn;
  if (drafting == Drafting::kOff && !sequence.overshot && may_guess(lane, request) &&
      flood_allowance(lane) > kMaxStageSequences) {
    const int steps = std::min(
        {options.max_run_ahead, request.max_length - request.length - 1, steps_ahead(lane, sequence)});
    if (grow(sequence, request.length + steps)) pending.run_ahead = steps;
  }
  add_pass(sequence, std::move(pending));
  return true;
}

void Scheduler::State::add_pass(Sequence& sequence, PendingPass pending) {
  const Request& request = *sequence.request;
  Pass& pass = batch.emplace_back();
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
  if (needs_snapshots && pass.drafts > 0)
    pass.snapshots[kDraftSnapshot] = sequence.snapshots[kDraftSnapshot] = pass.position;
  for (const SnapshotKind kind : {kBranchSnapshot, kPromptSnapshot}) {
    const int position = sequence.snapshots[kind];
    if (position >= pass.position && position < pass.position + pass.count) pass.snapshots[kind] = position;
  }
  sequence.pending_passes.push_back(std::move(pending));
  batch_sequences.push_back(&sequence);
}

void Scheduler::State::send(Lane& lane) {
  const BatchId id = ++counters.batches;
  int tokens = 0;
  for (const Pass& pass : batch) tokens += pass.count;
  for (std::size_t i = 0; i < batch.size(); ++i) {
    batch[i].batch = id;
    batch[i].batch_tokens = lane.sizes->loose ? 2 * tokens : tokens;
    // A lone stream that runs ahead holds no place in the window, or a new prompt would wait for all its
    // steps. Nor does a guessed pass.
    PendingPass& pending = batch_sequences[i]->pending_passes.back();
    if (!pending.guess && (pending.run_ahead == 0 || !streams_run_alone(lane)))
      pending.weight = static_cast<int>(std::int64_t{kBatchWeight} * batch[i].count / tokens);
    lane.weight += pending.weight;
  }
  batch_sequences.clear();

  const auto entry = [](const Pass& pass) { return pass.route->front().stage; };
  while (!batch.empty()) {
    Dispatch message{entry(batch.front())};
    const auto is_for_it = [&](const Pass& pass) { return entry(pass) == message.stage; };
    if (std::ranges::all_of(batch, is_for_it)) {
      message.passes = std::exchange(batch, {});
    } else {
      const auto others = std::stable_partition(batch.begin(), batch.end(), is_for_it);
      message.passes.assign(std::make_move_iterator(batch.begin()), std::make_move_iterator(others));
      batch.erase(batch.begin(), others);
    }
    actions.emplace_back(std::move(message));
  }
}

}  // namespace millrace::schedule
