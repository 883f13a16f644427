#include "schedule/scheduler.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/error.h"
#include "schedule/state.h"

namespace millrace::schedule {

using Phase = Sequence::Phase;

Scheduler::Scheduler(Options options) : state_(std::make_unique<State>(options)) {}
Scheduler::~Scheduler() = default;

std::vector<Action> Scheduler::step(Event event) {
  std::visit([&](auto& happened) { state_->on(happened); }, event);
  return std::exchange(state_->actions, {});
}

std::vector<Action> Scheduler::dispatch() {
  state_->dispatch();
  return std::exchange(state_->actions, {});
}

int Scheduler::longest_context() const {
  return std::min(state_->network.longest_blocks(), 1 << 26) * kKvBlockTokens;
}

std::span<const Token> Scheduler::tokens(RequestId request) const {
  const auto found = state_->requests.find(request);
  return found == state_->requests.end() ? std::span<const Token>() : found->second.tokens;
}

std::shared_ptr<const Route> Scheduler::route(RequestId request) const {
  const auto found = state_->requests.find(request);
  return found != state_->requests.end() && found->second.sequence ? found->second.route : nullptr;
}

int Scheduler::cached_tokens(RequestId request) const {
  const auto found = state_->requests.find(request);
  return found == state_->requests.end() ? 0 : found->second.cached_tokens;
}

StageUse Scheduler::use(StageId stage) const {
  const Node* node = state_->network.find(stage);
  return node ? node->use : StageUse();
}

Counters Scheduler::counters() const {
  Counters counters = state_->counters;
  counters.waiting = static_cast<int>(state_->requests.size()) - counters.running;
  counters.guessed_tokens = state_->drafter_record.scored;
  counters.right_guesses = state_->drafter_record.right;
  return counters;
}

double Scheduler::predicted_tokens_per_s() const {
  double rate = 0;
  for (const Lane& lane : state_->lanes) rate += lane.decoding > 0 ? lane.decoding / lane.sizes->loop_s : 0;
  return rate;
}

void Scheduler::audit() const { state_->audit(); }

void Scheduler::State::on(Submit& event) {
  const int length = event.prompt.empty() ? event.prompt_tokens : static_cast<int>(event.prompt.size());
  if (length < 1 || event.max_tokens < 1 || requests.contains(event.request)) {
    throw Error("request {} has no prompt, asks for no tokens or was submitted twice", event.request);
  }
  Request& request = requests[event.request];
  request.id = event.request;
  request.claim = event.claim;
  request.arrival = ++stamps + (event.claim.is_batch ? std::uint64_t{1} << 62 : 0);
  waiting.open(request.claim);
  request.tokens = std::move(event.prompt);
  request.prompt_length = request.length = length;
  request.max_length = length + std::min(event.max_tokens, 1 << 30);
  request.stop_tokens = std::move(event.stop_tokens);
  request.lockstep = event.lockstep;
  if (options.prefix_cache && !request.tokens.empty()) request.cache_group = std::move(event.cache_group);
  if (context > 0) request.max_length = std::max(length + 1, std::min(request.max_length, context));
  enqueue(request);
}

void Scheduler::State::on(const Cancel& event) {
  const auto found = requests.find(event.request);
  if (found != requests.end()) finish(found->second, Ending::kCancelled);
}

void Scheduler::State::on(const PassDone& event) {
  const auto found = by_id.find(event.sequence);
  if (found == by_id.end() || found->second->pending_passes.empty()) return;
  Sequence& sequence = *found->second;
  PendingPass& front = sequence.pending_passes.front();
  const bool count_fits = front.samples
                              ? !event.tokens.empty() && event.tokens.size() <= front.drafts.size() + 1
                              : event.tokens.empty();
  if (event.position != front.position || !count_fits || (event.continues && front.run_ahead == 0)) return;

  const PendingPass pending = std::move(front);
  sequence.pending_passes.pop_front();
  if (!sequence.pending_passes.empty() && sequence.pending_passes.front().guess) {
    const bool stands = event.tokens.size() > pending.drafts.size() &&
                        event.tokens.back() == sequence.pending_passes.front().guess;
    if (!stands) sequence.pending_passes.clear();
    counters.accepted_drafts += stands ? 1 : 0;
  }
  if (event.continues) {
    sequence.pending_passes.push_back({.position = pending.position + pending.count,
                                       .count = 1,
                                       .samples = true,
                                       .run_ahead = pending.run_ahead - 1,
                                       .weight = pending.weight});
    ++counters.run_ahead_steps;
  }
  Lane& lane = lanes[sequence.lane];
  lane.has_changed = true;
  lane.weight -= event.continues ? 0 : pending.weight;
  lane.slices -= pending.slice ? 1 : 0;
  unpin_parent(sequence);
  if (!sequence.request) {
    settle(sequence);
    return;
  }
  sequence.computed = pending.position + pending.count;
  if (pending.samples) take_tokens(sequence, pending, event);
}

void Scheduler::State::take_tokens(Sequence& sequence, const PendingPass& pending, const PassDone& done) {
  Request& request = *sequence.request;
  Lane& lane = lanes[sequence.lane];
  if (sequence.phase == Phase::kPrefilled) {
    set_phase(sequence, Phase::kDecoding);
    offer_prefix(sequence, request.length);
  }
  for (std::size_t i = 0; i < done.tokens.size(); ++i) {
    if (i > 0) {
      if (done.tokens[i - 1] != pending.drafts[i - 1]) break;
      ++sequence.computed;
      ++counters.accepted_drafts;
    }
    sequence.overshot = needs_snapshots && i < pending.drafts.size();
    const Token token = done.tokens[i];
    if (!request.tokens.empty()) request.tokens.push_back(token);
    ++request.length;
    ++request.undrafted;
    waiting.charge(request.claim, 1);
    request.guesses.confirm(token, drafter_record);
    drafter_record.count_token();
    ++lane.context;
    actions.emplace_back(Emit{request.id, token, static_cast<int>(i)});
    const bool stops = std::ranges::find(request.stop_tokens, token) != request.stop_tokens.end();
    if (stops || request.length == request.max_length) {
      finish(request, stops ? Ending::kStopToken : Ending::kLength);
      return;
    }
  }
  if (!sequence.pending_passes.empty()) return;
  drafter_record.learn_time(done.guess_s);
  if (!done.guesses.empty()) request.guesses.replace(done.guesses, false);
  lane.ready.push_back(&sequence);
}

void Scheduler::State::finish(Request& request, Ending ending) {
  actions.emplace_back(Finish{request.id, ending, request.cached_tokens, request.route});
  if (Sequence* sequence = request.sequence) {
    detach(*sequence);
    settle(*sequence);
  } else {
    waiting.erase(request);
  }
  waiting.close(request.claim);
  requests.erase(RequestId{request.id});
}

void Scheduler::State::on(SetTopology& event) {
  Network::validate(event.topology);
  std::set<StageId> kept;
  for (const Stage& stage : event.topology.stages) {
    const Node* known = network.find(stage.id);
    if (known && known->stage.layers == stage.layers && known->stage.kv_blocks <= stage.kv_blocks &&
        known->stage.sequences <= stage.sequences) {
      kept.insert(stage.id);
    }
  }
  abandon([&](const Node& node) { return !kept.contains(node.stage.id); });
  if (event.topology.context > 0) context = event.topology.context;
  needs_snapshots = event.topology.needs_snapshots;
  network.replace(std::move(event.topology), options.kv_fill);
  rebuild_lanes();
  for (auto next = requests.begin(); next != requests.end() && context > 0;) {
    Request& request = (next++)->second;
    request.max_length = std::min(request.max_length, context);
    if (request.length >= request.max_length) finish(request, Ending::kLength);
  }

  std::vector<SequenceId> draining;
  for (const auto& [id, sequence] : sequences) {
    if (!std::ranges::all_of(sequence.nodes, &Node::active)) draining.push_back(id);
  }
  for (const SequenceId id : draining) {
    const auto found = sequences.find(id);
    if (found == sequences.end()) continue;
    Sequence& sequence = found->second;
    if (sequence.phase == Phase::kCached) {
      release(sequence, false);
    } else if (sequence.request && blocks_for(sequence.request->max_length) <= network.longest_blocks()) {
      ++counters.reroutes;
      restart(sequence);
    }
  }

  waiting.clear();
  for (auto& [id, request] : requests) {
    if (!request.sequence) enqueue(request);
  }
}

void Scheduler::State::rebuild_lanes() {
  lanes.clear();
  for (const Pipeline& pipeline : network.pipelines()) lanes.emplace_back(pipeline);
  for (auto& [id, sequence] : sequences) {
    place(sequence);
    sequence.parked = false;
    Lane& lane = lanes[sequence.lane];
    for (const PendingPass& pending : sequence.pending_passes) {
      lane.weight += pending.weight;
      lane.slices += pending.slice ? 1 : 0;
    }
    if (sequence.phase == Phase::kPrefilling) lane.prefilling.push_back(&sequence);
    if (sequence.phase != Phase::kDecoding) continue;
    ++lane.decoding;
    lane.decoding_batch += sequence.request->claim.is_batch ? 1 : 0;
    lane.context += sequence.request->length;
    sequence.awaits_guesses = false;
    if (sequence.pending_passes.empty()) lane.ready.push_back(&sequence);
  }
}

void Scheduler::State::on(const StageReset& event) {
  abandon([&](const Node& node) { return node.stage.id == event.stage; });
}

void Scheduler::State::on(const StageSpeed& event) {
  if (!network.set_speed(event.stage, event.speed)) return;
  const int pipeline = network.find(event.stage)->pipeline;
  lanes[pipeline].sizer = BatchSizer(network.pipelines()[pipeline]);
}

void Scheduler::State::audit() const {
  std::map<StageId, StageUse> uses;
  std::vector<std::int64_t> weights(lanes.size());
  std::vector<int> idle(lanes.size());
  std::size_t running = 0;
  for (const auto& [id, sequence] : sequences) {
    const bool in_cache = sequence.phase == Phase::kCached;
    for (const Node* node : sequence.nodes) {
      StageUse& use = uses[node->stage.id];
      ++use.sequences;
      use.running += sequence.request ? 1 : 0;
      (in_cache ? use.cached_blocks : use.used_blocks) += sequence.blocks;
    }
    for (const PendingPass& pending : sequence.pending_passes) {
      weights[sequence.lane] += pending.weight;
      const int extra = static_cast<int>(pending.drafts.size()) + pending.run_ahead;
      MILLRACE_CHECK(blocks_for(pending.position + pending.count + extra) <= sequence.blocks);
    }
    running += sequence.request ? 1 : 0;
    idle[sequence.lane] += sequence.phase == Phase::kDecoding && sequence.pending_passes.empty() &&
                                   !sequence.awaits_guesses && !sequence.parked
                               ? 1
                               : 0;
    MILLRACE_CHECK(std::ranges::count(lanes[sequence.lane].parked, &sequence) == (sequence.parked ? 1 : 0));
    MILLRACE_CHECK(!sequence.request || sequence.request->sequence == &sequence);
    MILLRACE_CHECK(sequence.phase != Phase::kLeaving || !sequence.pending_passes.empty() ||
                   sequence.forks > 0);
    MILLRACE_CHECK(in_cache == cached.contains(sequence.cached_at));
  }
  MILLRACE_CHECK(std::cmp_equal(running, counters.running) && running + waiting.size() <= requests.size());
  for (const auto& [id, node] : network.nodes()) {
    MILLRACE_CHECK(uses[id] == node.use);
    MILLRACE_CHECK(node.free_blocks() >= 0 && node.use.sequences <= node.stage.sequences);
  }
  for (std::size_t i = 0; i < lanes.size(); ++i) {
    MILLRACE_CHECK(lanes[i].weight == weights[i]);
    MILLRACE_CHECK(std::cmp_equal(lanes[i].ready.size() + lanes[i].stalled.size(), idle[i]));
  }
}

}  // namespace millrace::schedule
