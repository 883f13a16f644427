#include "schedule/scheduler.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/error.h"
#include "schedule/batcher.h"

namespace millrace::schedule {

using Phase = Sequence::Phase;

// Takes the events, and owns the parts that act on them.
struct Scheduler::State {
  State(Options options, StoreView store) : ledger(options), saving(ledger, std::move(store)) {}

  void on(Submit& event);
  void on(const Resume& event);
  void on(const Cancel& event);
  void on(const PassDone& event);
  void on(const Drafted& event) { drafts.on(event); }
  void on(SetTopology& event);
  void on(const StageReset& event);
  void on(const StageSpeed& event);
  void on(const Saved& event) { saving.on(event); }
  void on(const Restored& event) { sequences.on(event); }
  void on(const Vacate& event);
  void take_tokens(Sequence& sequence, const PendingPass& pending, const PassDone& done);
  void redraw(Request& request);
  void finish(Request& request, Ending ending);
  // Ends the request if it has all the tokens that it asked for, or that the context allows.
  bool finish_if_full(Request& request);
  void move_off_inactive_stages();

  Ledger ledger;
  Saving saving;
  Sequences sequences{ledger, saving};
  Outbox outbox{ledger, saving};
  Drafts drafts{ledger, sequences, outbox};
  Batcher batcher{ledger, sequences, saving, drafts, outbox};
  int context = std::numeric_limits<int>::max();
};

Scheduler::Scheduler(Options options, StoreView store)
    : state_(std::make_unique<State>(options, std::move(store))) {}
Scheduler::~Scheduler() = default;

std::vector<Action> Scheduler::step(Event event) {
  std::visit([&](auto& happened) { state_->on(happened); }, event);
  return std::exchange(state_->ledger.actions, {});
}

std::vector<Action> Scheduler::dispatch() {
  state_->batcher.dispatch();
  return std::exchange(state_->ledger.actions, {});
}

int Scheduler::longest_context() const {
  return std::min(state_->ledger.network.longest_blocks(), 1 << 26) * kKvBlockTokens;
}

std::span<const Token> Scheduler::tokens(RequestId request) const {
  const auto found = state_->ledger.requests.find(request);
  return found == state_->ledger.requests.end() ? std::span<const Token>() : found->second.tokens;
}

std::shared_ptr<const Route> Scheduler::route(RequestId request) const {
  const auto found = state_->ledger.requests.find(request);
  return found != state_->ledger.requests.end() && found->second.sequence ? found->second.route : nullptr;
}

int Scheduler::cached_tokens(RequestId request) const {
  const auto found = state_->ledger.requests.find(request);
  return found == state_->ledger.requests.end() ? 0 : found->second.cached_tokens;
}

int Scheduler::computed_tokens(RequestId request) const {
  const auto found = state_->ledger.requests.find(request);
  if (found == state_->ledger.requests.end() || !found->second.sequence) return 0;
  const Request& running = found->second;
  return std::min(running.prompt_length, std::max(running.sequence->computed, running.cached_tokens));
}

bool Scheduler::has_stayed_within(StageId stage, int kv_blocks, int sequences) const {
  const Node* node = state_->ledger.network.find(stage);
  return node != nullptr && node->has_stayed_within(kv_blocks, sequences);
}

bool Scheduler::has_unsaved_work(StageId stage) const {
  const Node* node = state_->ledger.network.find(stage);
  return state_->saving.is_saving_on(stage) ||
         std::ranges::any_of(state_->sequences.all(), [&](const auto& entry) {
           return entry.second.passes(node) && !entry.second.is_away() && state_->saving.saves(entry.second);
         });
}

std::vector<SegmentName> Scheduler::open_segments() {
  std::vector<SegmentName> names;
  for (auto& [id, request] : state_->ledger.requests)
    std::ranges::copy(state_->saving.names_of(request), std::back_inserter(names));
  return names;
}

StageUse Scheduler::use(StageId stage) const {
  const Node* node = state_->ledger.network.find(stage);
  return node ? node->use : StageUse();
}

Counters Scheduler::counters() const {
  Counters counters = state_->ledger.counters;
  counters.waiting = static_cast<int>(state_->ledger.requests.size()) - counters.running;
  counters.guessed_tokens = state_->drafts.record().scored;
  counters.right_guesses = state_->drafts.record().right;
  return counters;
}

double Scheduler::predicted_tokens_per_s() const {
  double rate = 0;
  for (const Lane& lane : state_->ledger.lanes)
    rate += lane.decoding > 0 ? lane.decoding / lane.sizes->token_gap_s : 0;
  return rate;
}

void Scheduler::audit() const { state_->sequences.audit(); }

void Scheduler::State::on(Submit& event) {
  const int length = event.prompt.empty() ? event.prompt_tokens : static_cast<int>(event.prompt.size());
  if (length < 1 || event.max_tokens < 1 || ledger.requests.contains(event.request)) {
    throw Error("request {} has no prompt, asks for no tokens or was submitted twice", event.request);
  }
  Request& request = ledger.requests[event.request];
  request.id = event.request;
  request.claim = event.claim;
  request.arrival = ++ledger.stamps + (event.claim.is_batch ? std::uint64_t{1} << 62 : 0);
  ledger.waiting.open(request.claim);
  request.tokens = std::move(event.prompt);
  request.prompt_length = request.length = length;
  request.wanted_length = length + std::min(event.max_tokens, 1 << 30);
  request.stop_tokens = std::move(event.stop_tokens);
  request.lockstep = event.lockstep;
  request.screen = std::move(event.screen);
  request.system_tokens = std::clamp(event.system_tokens, 0, length - 1);
  if (ledger.options.prefix_cache && !request.tokens.empty())
    request.cache_group = std::move(event.cache_group);
  if (!finish_if_full(request)) ledger.enqueue(request);
}

void Scheduler::State::on(const Resume& event) {
  const auto found = ledger.requests.find(event.request);
  if (found != ledger.requests.end() && std::exchange(found->second.awaits_resume, false))
    ledger.enqueue(found->second);
}

void Scheduler::State::on(const Cancel& event) {
  const auto found = ledger.requests.find(event.request);
  if (found != ledger.requests.end()) finish(found->second, Ending::kCancelled);
}

void Scheduler::State::on(const PassDone& event) {
  Sequence* found = sequences.find(event.sequence);
  if (found == nullptr || found->pending_passes.empty()) return;
  Sequence& sequence = *found;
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
    ledger.counters.accepted_drafts += stands ? 1 : 0;
  }
  if (event.continues) {
    sequence.pending_passes.push_back({.position = pending.position + pending.count,
                                       .count = 1,
                                       .samples = true,
                                       .run_ahead = pending.run_ahead - 1,
                                       .weight = pending.weight});
    ++ledger.counters.run_ahead_steps;
  }
  Lane& lane = ledger.lanes[sequence.lane];
  lane.has_changed = true;
  lane.weight -= event.continues ? 0 : pending.weight;
  lane.chunks -= pending.chunk ? 1 : 0;
  sequences.unpin_parent(sequence);
  if (!sequence.request) {
    sequences.settle(sequence);
    return;
  }
  sequence.computed = pending.position + pending.count;
  if (pending.samples) take_tokens(sequence, pending, event);
}

void Scheduler::State::take_tokens(Sequence& sequence, const PendingPass& pending, const PassDone& done) {
  Request& request = *sequence.request;
  Lane& lane = ledger.lanes[sequence.lane];
  if (sequence.phase == Phase::kPrefilled) {
    sequences.set_phase(sequence, Phase::kDecoding);
    sequences.offer_prefix(sequence, request.length);
  }
  for (std::size_t i = 0; i < done.tokens.size(); ++i) {
    if (i > 0) {
      if (done.tokens[i - 1] != pending.drafts[i - 1]) break;
      ++sequence.computed;
      ++ledger.counters.accepted_drafts;
    }
    sequence.overshot = ledger.needs_snapshots && i < pending.drafts.size();
    const Token token = done.tokens[i];
    if (request.screen && !request.screen(token)) return redraw(request);
    if (!request.tokens.empty()) request.tokens.push_back(token);
    ++request.length;
    ++request.undrafted;
    ledger.waiting.charge(request.claim, 1);
    request.guesses.confirm(token, drafts.record());
    drafts.record().count_token();
    ++lane.context;
    ledger.actions.emplace_back(Emit{request.id, token, static_cast<int>(i)});
    if (std::ranges::count(request.stop_tokens, token) > 0) return finish(request, Ending::kStopToken);
    if (finish_if_full(request)) return;
    // Its route can hold no more of it, so it waits for one that can.
    if (request.length == request.max_length) return sequences.restart(sequence);
  }
  if (!sequence.pending_passes.empty()) return;
  if (sequence.is_moving) return sequences.move(sequence);
  drafts.record().learn_time(done.guess_s);
  if (!done.guesses.empty()) request.guesses.replace(done.guesses, false);
  lane.ready.push_back(&sequence);
}

void Scheduler::State::redraw(Request& request) {
  request.screen = nullptr;
  request.lockstep = true;
  request.awaits_resume = true;
  ledger.actions.emplace_back(Redraw{request.id});
  sequences.restart(*request.sequence);
}

bool Scheduler::State::finish_if_full(Request& request) {
  if (request.length < std::min(request.wanted_length, context)) return false;
  finish(request, request.length == request.wanted_length ? Ending::kLength : Ending::kOutOfContext);
  return true;
}

void Scheduler::State::finish(Request& request, Ending ending) {
  ledger.actions.emplace_back(Finish{request.id, ending, request.cached_tokens, request.route});
  if (Sequence* sequence = request.sequence) {
    sequences.detach(*sequence, true);
    sequences.settle(*sequence);
  } else {
    ledger.waiting.erase(request);
  }
  ledger.waiting.close(request.claim);
  ledger.requests.erase(RequestId{request.id});
}

void Scheduler::State::on(SetTopology& event) {
  Topology& topology = event.topology;
  Network::validate(topology);
  const int usable_context = topology.usable_context > 0 ? topology.usable_context : topology.context;
  if (topology.context > 0) {
    context = topology.context;
    ledger.usable_context = usable_context;
  }
  std::set<StageId> kept;
  for (const Stage& stage : topology.stages) {
    const Node* known = ledger.network.find(stage.id);
    if (known == nullptr || known->stage.layers != stage.layers) continue;
    const bool has_shrunk =
        stage.kv_blocks < known->stage.kv_blocks || stage.sequences < known->stage.sequences;
    const int blocks = static_cast<int>(stage.kv_blocks * ledger.options.kv_fill);
    const auto outgrows_it = [&](const auto& entry) {
      const Request& request = entry.second;
      return request.sequence && request.sequence->passes(known) && blocks_for(request.max_length) > blocks;
    };
    if (!has_shrunk || (known->has_stayed_within(blocks, stage.sequences) &&
                        std::ranges::none_of(ledger.requests, outgrows_it)))
      kept.insert(stage.id);
  }
  sequences.abandon([&](const Sequence& sequence) {
    return std::ranges::any_of(sequence.nodes,
                               [&](const Node* node) { return !kept.contains(node->stage.id); });
  });
  ledger.needs_snapshots = topology.needs_snapshots;
  ledger.layers = topology.layers;
  ledger.network.replace(std::move(topology), ledger.options.kv_fill);
  saving.forget_lost_stages();
  sequences.rebuild_lanes();
  for (auto next = ledger.requests.begin(); next != ledger.requests.end();) finish_if_full((next++)->second);
  move_off_inactive_stages();

  ledger.waiting.clear();
  for (auto& [id, request] : ledger.requests) {
    if (!request.sequence) ledger.enqueue(request);
  }
}

void Scheduler::State::move_off_inactive_stages() {
  // Passes that wait for an absent machine would hold blocks that their requests need on the other route.
  if (ledger.network.longest_blocks() > 0)
    sequences.abandon(
        [](const Sequence& sequence) { return sequence.is_away() && sequence.phase != Phase::kCached; });
  std::vector<SequenceId> draining;
  for (const auto& [id, sequence] : sequences.all()) {
    if (!sequence.is_away() && !std::ranges::all_of(sequence.nodes, &Node::active)) draining.push_back(id);
  }
  for (const SequenceId id : draining) {
    Sequence* sequence = sequences.find(id);
    if (sequence == nullptr) continue;
    const Request* request = sequence->request;
    if (sequence->phase == Phase::kCached) {
      sequences.release(*sequence, false);
    } else if (request != nullptr && request->length < ledger.usable_context &&
               blocks_for(std::min(request->wanted_length, ledger.usable_context)) <=
                   ledger.network.longest_blocks()) {
      sequences.move(*sequence);
    }
  }
}

void Scheduler::State::on(const StageReset& event) {
  const Node* node = ledger.network.find(event.stage);
  sequences.abandon([&](const Sequence& sequence) { return sequence.passes(node); });
}

void Scheduler::State::on(const Vacate& event) {
  Node* node = ledger.network.find(event.stage);
  if (node == nullptr) return;
  node->is_vacating = event.is_vacating;
  for (auto& [id, request] : ledger.requests) {
    Sequence* sequence = request.sequence;
    if (event.is_vacating && sequence != nullptr && sequence->passes(node) && saving.saves(*sequence))
      sequences.move(*sequence);
  }
}

void Scheduler::State::on(const StageSpeed& event) {
  if (!ledger.network.set_speed(event.stage, event.speed)) return;
  const int pipeline = ledger.network.find(event.stage)->pipeline;
  ledger.lanes[pipeline].sizer = BatchSizer(ledger.network.pipelines()[pipeline]);
}

}  // namespace millrace::schedule
