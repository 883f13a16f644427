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
  explicit State(Options options) : books(options) {}

  void on(Submit& event);
  void on(const Resume& event);
  void on(const Cancel& event);
  void on(const PassDone& event);
  void on(const Drafted& event) { drafts.on(event); }
  void on(SetTopology& event);
  void on(const StageReset& event);
  void on(const StageSpeed& event);
  void take_tokens(Sequence& sequence, const PendingPass& pending, const PassDone& done);
  void redraw(Request& request);
  void finish(Request& request, Ending ending);
  void finish_at_limit(Request& request);

  Books books;
  Sequences sequences{books};
  Outbox outbox{books};
  Drafts drafts{books, sequences, outbox};
  Batcher batcher{books, sequences, drafts, outbox};
  int context = 0;
};

Scheduler::Scheduler(Options options) : state_(std::make_unique<State>(options)) {}
Scheduler::~Scheduler() = default;

std::vector<Action> Scheduler::step(Event event) {
  std::visit([&](auto& happened) { state_->on(happened); }, event);
  return std::exchange(state_->books.actions, {});
}

std::vector<Action> Scheduler::dispatch() {
  state_->batcher.dispatch();
  return std::exchange(state_->books.actions, {});
}

int Scheduler::longest_context() const {
  return std::min(state_->books.network.longest_blocks(), 1 << 26) * kKvBlockTokens;
}

std::span<const Token> Scheduler::tokens(RequestId request) const {
  const auto found = state_->books.requests.find(request);
  return found == state_->books.requests.end() ? std::span<const Token>() : found->second.tokens;
}

std::shared_ptr<const Route> Scheduler::route(RequestId request) const {
  const auto found = state_->books.requests.find(request);
  return found != state_->books.requests.end() && found->second.sequence ? found->second.route : nullptr;
}

int Scheduler::cached_tokens(RequestId request) const {
  const auto found = state_->books.requests.find(request);
  return found == state_->books.requests.end() ? 0 : found->second.cached_tokens;
}

StageUse Scheduler::use(StageId stage) const {
  const Node* node = state_->books.network.find(stage);
  return node ? node->use : StageUse();
}

Counters Scheduler::counters() const {
  Counters counters = state_->books.counters;
  counters.waiting = static_cast<int>(state_->books.requests.size()) - counters.running;
  counters.guessed_tokens = state_->drafts.record().scored;
  counters.right_guesses = state_->drafts.record().right;
  return counters;
}

double Scheduler::predicted_tokens_per_s() const {
  double rate = 0;
  for (const Lane& lane : state_->books.lanes)
    rate += lane.decoding > 0 ? lane.decoding / lane.sizes->loop_s : 0;
  return rate;
}

void Scheduler::audit() const { state_->sequences.audit(); }

void Scheduler::State::on(Submit& event) {
  const int length = event.prompt.empty() ? event.prompt_tokens : static_cast<int>(event.prompt.size());
  if (length < 1 || event.max_tokens < 1 || books.requests.contains(event.request)) {
    throw Error("request {} has no prompt, asks for no tokens or was submitted twice", event.request);
  }
  Request& request = books.requests[event.request];
  request.id = event.request;
  request.claim = event.claim;
  request.arrival = ++books.stamps + (event.claim.is_batch ? std::uint64_t{1} << 62 : 0);
  books.waiting.open(request.claim);
  request.tokens = std::move(event.prompt);
  request.prompt_length = request.length = length;
  request.max_length = request.wanted_length = length + std::min(event.max_tokens, 1 << 30);
  request.stop_tokens = std::move(event.stop_tokens);
  request.lockstep = event.lockstep;
  request.screen = std::move(event.screen);
  if (books.options.prefix_cache && !request.tokens.empty())
    request.cache_group = std::move(event.cache_group);
  if (context > 0) request.max_length = std::min(request.max_length, context);
  if (length >= request.max_length) return finish_at_limit(request);
  books.enqueue(request);
}

void Scheduler::State::on(const Resume& event) {
  const auto found = books.requests.find(event.request);
  if (found != books.requests.end() && std::exchange(found->second.awaits_resume, false))
    books.enqueue(found->second);
}

void Scheduler::State::on(const Cancel& event) {
  const auto found = books.requests.find(event.request);
  if (found != books.requests.end()) finish(found->second, Ending::kCancelled);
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
    books.counters.accepted_drafts += stands ? 1 : 0;
  }
  if (event.continues) {
    sequence.pending_passes.push_back({.position = pending.position + pending.count,
                                       .count = 1,
                                       .samples = true,
                                       .run_ahead = pending.run_ahead - 1,
                                       .weight = pending.weight});
    ++books.counters.run_ahead_steps;
  }
  Lane& lane = books.lanes[sequence.lane];
  lane.has_changed = true;
  lane.weight -= event.continues ? 0 : pending.weight;
  lane.slices -= pending.slice ? 1 : 0;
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
  Lane& lane = books.lanes[sequence.lane];
  if (sequence.phase == Phase::kPrefilled) {
    sequences.set_phase(sequence, Phase::kDecoding);
    sequences.offer_prefix(sequence, request.length);
  }
  for (std::size_t i = 0; i < done.tokens.size(); ++i) {
    if (i > 0) {
      if (done.tokens[i - 1] != pending.drafts[i - 1]) break;
      ++sequence.computed;
      ++books.counters.accepted_drafts;
    }
    sequence.overshot = books.needs_snapshots && i < pending.drafts.size();
    const Token token = done.tokens[i];
    if (request.screen && !request.screen(token)) return redraw(request);
    if (!request.tokens.empty()) request.tokens.push_back(token);
    ++request.length;
    ++request.undrafted;
    books.waiting.charge(request.claim, 1);
    request.guesses.confirm(token, drafts.record());
    drafts.record().count_token();
    ++lane.context;
    books.actions.emplace_back(Emit{request.id, token, static_cast<int>(i)});
    if (std::ranges::count(request.stop_tokens, token) > 0) return finish(request, Ending::kStopToken);
    if (request.length == request.max_length) return finish_at_limit(request);
  }
  if (!sequence.pending_passes.empty()) return;
  drafts.record().learn_time(done.guess_s);
  if (!done.guesses.empty()) request.guesses.replace(done.guesses, false);
  lane.ready.push_back(&sequence);
}

void Scheduler::State::redraw(Request& request) {
  request.screen = nullptr;
  request.lockstep = true;
  request.awaits_resume = true;
  books.actions.emplace_back(Redraw{request.id});
  sequences.restart(*request.sequence);
}

void Scheduler::State::finish_at_limit(Request& request) {
  finish(request, request.length == request.wanted_length ? Ending::kLength : Ending::kOutOfContext);
}

void Scheduler::State::finish(Request& request, Ending ending) {
  books.actions.emplace_back(Finish{request.id, ending, request.cached_tokens, request.route});
  if (Sequence* sequence = request.sequence) {
    sequences.detach(*sequence);
    sequences.settle(*sequence);
  } else {
    books.waiting.erase(request);
  }
  books.waiting.close(request.claim);
  books.requests.erase(RequestId{request.id});
}

void Scheduler::State::on(SetTopology& event) {
  Network::validate(event.topology);
  std::set<StageId> kept;
  for (const Stage& stage : event.topology.stages) {
    const Node* known = books.network.find(stage.id);
    if (known && known->stage.layers == stage.layers && known->stage.kv_blocks <= stage.kv_blocks &&
        known->stage.sequences <= stage.sequences) {
      kept.insert(stage.id);
    }
  }
  sequences.abandon([&](const Node& node) { return !kept.contains(node.stage.id); });
  if (event.topology.context > 0) context = event.topology.context;
  books.needs_snapshots = event.topology.needs_snapshots;
  books.network.replace(std::move(event.topology), books.options.kv_fill);
  sequences.rebuild_lanes();
  for (auto next = books.requests.begin(); next != books.requests.end() && context > 0;) {
    Request& request = (next++)->second;
    // One that is running may be on a route that could not hold a longer context.
    request.max_length = std::min(request.sequence ? request.max_length : request.wanted_length, context);
    if (request.length >= request.max_length) finish_at_limit(request);
  }

  std::vector<SequenceId> draining;
  for (const auto& [id, sequence] : sequences.all()) {
    if (!std::ranges::all_of(sequence.nodes, &Node::active)) draining.push_back(id);
  }
  for (const SequenceId id : draining) {
    const auto found = sequences.all().find(id);
    if (found == sequences.all().end()) continue;
    Sequence& sequence = found->second;
    if (sequence.phase == Phase::kCached) {
      sequences.release(sequence, false);
    } else if (sequence.request &&
               blocks_for(sequence.request->max_length) <= books.network.longest_blocks()) {
      ++books.counters.reroutes;
      sequences.restart(sequence);
    }
  }

  books.waiting.clear();
  for (auto& [id, request] : books.requests) {
    if (!request.sequence) books.enqueue(request);
  }
}

void Scheduler::State::on(const StageReset& event) {
  sequences.abandon([&](const Node& node) { return node.stage.id == event.stage; });
}

void Scheduler::State::on(const StageSpeed& event) {
  if (!books.network.set_speed(event.stage, event.speed)) return;
  const int pipeline = books.network.find(event.stage)->pipeline;
  books.lanes[pipeline].sizer = BatchSizer(books.network.pipelines()[pipeline]);
}

}  // namespace millrace::schedule
