#include "schedule/sequences.h"

#include <algorithm>
#include <limits>
#include <ranges>
#include <utility>

#include "base/error.h"

namespace millrace::schedule {
namespace {

using Phase = Sequence::Phase;

constexpr std::size_t kMaxCachedSequences = 1024;
constexpr int kMostFailedRestores = 3;

}  // namespace

Sequence* Sequences::find(SequenceId id) const {
  const auto found = by_id_.find(id);
  return found == by_id_.end() ? nullptr : found->second;
}

Sequence& Sequences::create(std::vector<Node*> nodes) {
  Sequence& sequence = sequences_[++last_sequence_];
  sequence.id = last_sequence_;
  by_id_[sequence.id] = &sequence;
  sequence.nodes = std::move(nodes);
  Route route;
  int layer = 0;
  for (const Node* node : sequence.nodes) {
    route.push_back({node->stage.id, std::exchange(layer, node->stage.layers.end)});
  }
  sequence.route = std::make_shared<const Route>(std::move(route));
  return sequence;
}

void Sequences::open(Request& request, std::vector<Node*> nodes, Sequence* parent, int shared_tokens) {
  Sequence& sequence = create(std::move(nodes));
  if (parent) {
    count(*parent, -1);
    if (parent->phase == Phase::kCached) parent->phase = Phase::kLeaving;
    sequence.blocks = shared_tokens / kKvBlockTokens;
    sequence.shared = parent->shared.fork(sequence.blocks);
    count(*parent, 1);
    ++parent->forks;
    sequence.parent = parent;
  }
  begin(request, sequence, shared_tokens);
  start_prefilling(sequence);
}

void Sequences::take_over(Request& request, Sequence& cached, int shared_tokens) {
  count(cached, -1);
  prefixes_.remove(cached.id);
  cached = {.id = cached.id,
            .route = cached.route,
            .nodes = cached.nodes,
            .blocks = cached.blocks,
            .shared = cached.shared,
            .taken_over = true};
  cached.shared.cut_to(shared_tokens / kKvBlockTokens);
  begin(request, cached, shared_tokens);
  start_prefilling(cached);
}

void Sequences::restore(Request& request, std::vector<Node*> nodes, std::vector<Segment> segments) {
  Sequence& sequence = create(std::move(nodes));
  sequence.phase = Phase::kRestoring;
  sequence.taken_over = true;
  begin(request, sequence, segments.back().end);
  saving_.restore(sequence, std::move(segments));
}

void Sequences::on(const Restored& event) {
  Sequence* sequence = find(event.sequence);
  if (sequence == nullptr || sequence->phase != Phase::kRestoring) return;
  if (event.failed_at) {
    Request& request = *sequence->request;
    ++ledger_.counters.failed_restores;
    request.restorable_tokens = ++request.failed_restores < kMostFailedRestores ? *event.failed_at : 0;
    return restart(*sequence);
  }
  std::erase(sequence->restoring, event.stage);
  if (!sequence->restoring.empty()) return;
  ledger_.counters.fetched_tokens += sequence->fetched_tokens;
  ledger_.counters.restored_tokens += sequence->sent - sequence->fetched_tokens;
  sequence->computed = sequence->sent;
  set_phase(*sequence, Phase::kPrefilling);
  start_prefilling(*sequence);
}

void Sequences::start_prefilling(Sequence& sequence) {
  Request& request = *sequence.request;
  if (request.length == request.prompt_length) request.cached_tokens = sequence.sent;
  ledger_.counters.cached_tokens += sequence.sent;
  ledger_.lanes[sequence.lane].prefilling.push_back(&sequence);
}

void Sequences::begin(Request& request, Sequence& sequence, int shared_tokens) {
  ledger_.waiting.erase(request);
  request.route = sequence.route;
  request.sequence = &sequence;
  sequence.request = &request;
  sequence.sent = shared_tokens;
  plan_snapshots(sequence);
  saving_.begin(sequence);
  place(sequence);
  count(sequence, 1);
  for (Node* node : sequence.nodes)
    evict(*node, [&] { return node->use.sequences <= node->stage.sequences && node->free_blocks() >= 0; });
  const bool fits = grow(sequence, request.length);
  MILLRACE_CHECK(fits);
}

// Chooses where to take snapshots. One is near the prompt's end, for the next turn of a chat. Another is
// where this prompt parts from an earlier one, because later prompts with the same system prompt will part
// there too.
void Sequences::plan_snapshots(Sequence& sequence) const {
  const Request& request = *sequence.request;
  if (!ledger_.needs_snapshots || !request.cache_group) return;
  const int near_end = std::max(sequence.sent, request.length - kReplyOpeningTokens);
  if (near_end >= kKvBlockTokens) sequence.snapshots[kPromptSnapshot] = near_end;
  const auto common = prefixes_.find(*request.cache_group, std::span(request.tokens).first(near_end));
  // The sequence also keeps the fork point that it starts from, so that the point outlives the parent.
  const int branch = std::max(sequence.sent, common.empty() ? 0 : common[0].tokens);
  if (branch >= kKvBlockTokens && branch < near_end) sequence.snapshots[kBranchSnapshot] = branch;
}

// Lets later requests share the first `tokens` of a sequence that still has its request.
void Sequences::offer_prefix(const Sequence& sequence, int tokens) {
  const std::optional<std::string>& group = sequence.request->cache_group;
  if (group) offer(sequence, *group, std::span(sequence.request->tokens).first(tokens));
}

void Sequences::offer(const Sequence& sequence, const std::string& group, std::span<const Token> tokens) {
  prefixes_.add(sequence.id, group, tokens);
  for (const SnapshotKind kind : {kBranchSnapshot, kPromptSnapshot}) {
    if (sequence.snapshots[kind] < std::ssize(tokens))
      prefixes_.add_fork_point(sequence.id, sequence.snapshots[kind]);
  }
}

bool Sequences::is_finishing_prefix_of(const Request& request) const {
  return std::ranges::any_of(interrupted_, [&](const auto& entry) {
    const auto& [group, tokens] = entry.second;
    return group == request.cache_group && std::ranges::mismatch(tokens, request.tokens).in1 == tokens.end();
  });
}

// Releases the stage's cached sequences, the least recently used first, until `enough` returns true.
void Sequences::evict(const Node& node, const std::function<bool()>& enough) {
  for (auto oldest = cached_.begin(); !enough();) {
    Sequence& victim = *(oldest++)->second;
    if (victim.passes(&node)) release(victim, false);
  }
}

// Ties the sequence to the network as it is now.
void Sequences::place(Sequence& sequence) {
  sequence.lane = sequence.nodes.front()->pipeline;
  sequence.shortcut_s = ledger_.network.shortcut_s(sequence.nodes.front(), sequence.nodes.back());
  sequence.most_tokens = std::numeric_limits<int>::max();
  sequence.branches.clear();
  const auto note = [&](Resource* resource) {
    if (resource && sequence.lane != 0 && resource->pipeline == sequence.lane && resource->share < 1 - 1e-9) {
      sequence.branches.push_back(resource);
    }
  };
  const Node* previous = nullptr;
  for (Node* node : sequence.nodes) {
    sequence.most_tokens = std::min(sequence.most_tokens, node->stage.limits.tokens);
    note(ledger_.network.link(std::exchange(previous, node), node));
    note(node);
    if (sequence.request) ledger_.lanes[node->pipeline].holders.insert(&sequence);
  }
}

// Grows the sequence's KV on every stage to hold `tokens` in all, evicting cached sequences as needed.
// Returns false, and takes nothing, if a stage lacks the room.
bool Sequences::grow(Sequence& sequence, int tokens) {
  const int more = blocks_for(tokens) - sequence.blocks;
  if (more <= 0) return true;
  if (std::ranges::any_of(sequence.nodes,
                          [&](const Node* node) { return node->available_blocks() < more; })) {
    return false;
  }
  for (Node* node : sequence.nodes) {
    evict(*node, [&] { return node->free_blocks() >= more; });
    node->use.used_blocks += more;
    node->peak_blocks = std::max(node->peak_blocks, node->use.used_blocks + node->use.cached_blocks);
    node->peak_sequences = std::max(node->peak_sequences, node->use.sequences);
  }
  sequence.blocks += more;
  return true;
}

void Sequences::restart(Sequence& sequence) {
  Request& request = *sequence.request;
  detach(sequence, false);
  settle(sequence);
  ledger_.enqueue(request);
}

void Sequences::move(Sequence& sequence) {
  sequence.is_moving = saving_.saves(sequence) && ledger_.needs_snapshots &&
                       sequence.phase != Phase::kPrefilling && !sequence.pending_passes.empty();
  if (sequence.is_moving) return;
  ++ledger_.counters.reroutes;
  restart(sequence);
}

// Where a sequence that stops now can be resumed once its passes are back. 0 if that is not known, because a
// state that cannot be cut back is about to take in tokens that the request will never get.
int Sequences::reusable_tokens(const Sequence& sequence) const {
  if (sequence.pending_passes.empty())
    return sequence.overshot ? sequence.snapshots[kDraftSnapshot] : sequence.computed;
  if (sequence.pending_passes.back().chunk) return sequence.sent;
  return ledger_.needs_snapshots ? 0 : sequence.computed;
}

// Parts the sequence from its request. What its passes in flight bring back is ignored.
void Sequences::detach(Sequence& sequence, bool has_ended) {
  Request& request = *sequence.request;
  Lane& lane = ledger_.lanes[sequence.lane];
  if (sequence.parked) {
    std::erase(lane.parked, &sequence);
  } else if (sequence.phase == Phase::kPrefilling) {
    for (Resource* resource : sequence.branches) resource->allotted = 0;
    std::erase(lane.prefilling, &sequence);
    lane.allot();
  } else if (sequence.pending_passes.empty() && lane.stalled.erase(request.arrival) == 0) {
    std::erase(lane.ready, &sequence);
  }
  offer_prefix(sequence, sequence.computed);
  saving_.stop(sequence, reusable_tokens(sequence), has_ended);
  if (sequence.pending_passes.empty()) {
    prefixes_.add_fork_point(sequence.id, reusable_tokens(sequence));
  } else if (ledger_.needs_snapshots && request.cache_group && sequence.pending_passes.back().chunk) {
    interrupted_[sequence.id] = {*request.cache_group,
                                 {request.tokens.begin(), request.tokens.begin() + sequence.sent}};
  }
  set_phase(sequence, Phase::kLeaving);
  sequence.parked = false;
  for (const Node* node : sequence.nodes) ledger_.lanes[node->pipeline].holders.erase(&sequence);
  if (!sequence.opened) unpin_parent(sequence);
  request.sequence = nullptr;
  sequence.request = nullptr;
}

void Sequences::set_phase(Sequence& sequence, Phase phase) {
  count(sequence, -1);
  sequence.phase = phase;
  count(sequence, 1);
}

void Sequences::set_parked(Sequence& sequence, bool parked) {
  Lane& lane = ledger_.lanes[sequence.lane];
  count(sequence, -1);
  sequence.parked = parked;
  count(sequence, 1);
  for (Resource* resource : sequence.branches) resource->allotted = 0;
  (parked                                           ? lane.parked
   : sequence.phase == Sequence::Phase::kPrefilling ? lane.prefilling
                                                    : lane.ready)
      .push_back(&sequence);
}

// Adds the sequence to every total that depends on its phase. A `sign` of -1 takes the sequence out of them.
void Sequences::count(const Sequence& sequence, int sign) {
  const bool in_cache = sequence.phase == Phase::kCached;
  const bool leaving = sequence.phase == Phase::kLeaving;
  const int running = in_cache || leaving ? 0 : sign;
  SharedBlocks::Count blocks = sequence.shared.count(sign, in_cache);
  (in_cache ? blocks.cached : blocks.used) += sign * (sequence.blocks - sequence.shared.size());
  for (Node* node : sequence.nodes) {
    node->use.sequences += sign;
    node->use.running += running;
    node->leaving += leaving ? sign : 0;
    node->use.used_blocks += blocks.used;
    node->use.cached_blocks += blocks.cached;
  }
  ledger_.counters.running += running;
  ledger_.lanes[sequence.lane].has_changed = true;
  if (sequence.phase == Phase::kDecoding && !sequence.parked) {
    ledger_.lanes[sequence.lane].decoding += sign;
    ledger_.lanes[sequence.lane].decoding_batch += sequence.request->claim.is_batch ? sign : 0;
    ledger_.lanes[sequence.lane].context += sign * sequence.request->length;
  }
  if (in_cache && sign < 0) cached_.erase(sequence.cached_at);
}

void Sequences::unpin_parent(Sequence& sequence) {
  if (Sequence* parent = std::exchange(sequence.parent, nullptr)) {
    --parent->forks;
    settle(*parent);
  }
}

// Caches or releases a sequence without a request, once nothing depends on it.
void Sequences::settle(Sequence& sequence) {
  if (sequence.phase != Phase::kLeaving || !sequence.pending_passes.empty()) return;
  saving_.send_last_saves(sequence);
  if (const auto prefix = interrupted_.extract(sequence.id)) {
    offer(sequence, prefix.mapped().group, prefix.mapped().tokens);
    prefixes_.add_fork_point(sequence.id, sequence.sent);
  }
  if (sequence.forks > 0) return;
  const bool has_future = std::ranges::all_of(sequence.nodes, &Node::active) || sequence.is_away();
  if (!prefixes_.contains(sequence.id) || !has_future) {
    release(sequence, false);
    return;
  }
  set_phase(sequence, Phase::kCached);
  sequence.cached_at = ++ledger_.stamps;
  cached_[sequence.cached_at] = &sequence;
  if (cached_.size() > kMaxCachedSequences) release(*cached_.begin()->second, false);
}

void Sequences::release(Sequence& sequence, bool abandoned) {
  if (sequence.opened || sequence.taken_over)
    ledger_.actions.emplace_back(Release{sequence.id, sequence.route, abandoned});
  count(sequence, -1);
  prefixes_.remove(sequence.id);
  interrupted_.erase(sequence.id);
  by_id_.erase(sequence.id);
  sequences_.erase(SequenceId{sequence.id});
}

void Sequences::abandon(const std::function<bool(const Sequence&)>& is_lost) {
  std::vector<Sequence*> doomed;
  for (auto& [id, sequence] : sequences_) {
    if (!is_lost(sequence)) continue;
    sequence.parent = nullptr;  // The parent has the same route, so it is doomed too.
    doomed.push_back(&sequence);
  }
  for (Sequence* sequence : std::views::reverse(doomed)) {
    if (Request* request = sequence->request) {
      ++ledger_.counters.reroutes;
      detach(*sequence, false);
      ledger_.enqueue(*request);
    }
    saving_.abandon(sequence->id);
    Lane& lane = ledger_.lanes[sequence->lane];
    for (const PendingPass& pending : sequence->pending_passes) {
      lane.weight -= pending.weight;
      lane.chunks -= pending.chunk ? 1 : 0;
    }
    release(*sequence, !sequence->pending_passes.empty() || sequence->forks > 0);
  }
}

void Sequences::rebuild_lanes() {
  ledger_.lanes.clear();
  for (const Pipeline& pipeline : ledger_.network.pipelines()) ledger_.lanes.emplace_back(pipeline);
  for (auto& [id, sequence] : sequences_) {
    place(sequence);
    sequence.parked = false;
    Lane& lane = ledger_.lanes[sequence.lane];
    for (const PendingPass& pending : sequence.pending_passes) {
      lane.weight += pending.weight;
      lane.chunks += pending.chunk ? 1 : 0;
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

void Sequences::audit() const {
  std::map<StageId, StageUse> uses;
  std::vector<std::int64_t> weights(ledger_.lanes.size());
  std::vector<int> idle(ledger_.lanes.size());
  std::size_t running = 0;
  for (const auto& [id, sequence] : sequences_) {
    const bool in_cache = sequence.phase == Phase::kCached;
    // Shared blocks are counted by taking out their holders one by one. They are put back below.
    const SharedBlocks::Count freed = sequence.shared.count(-1, in_cache);
    for (const Node* node : sequence.nodes) {
      StageUse& use = uses[node->stage.id];
      ++use.sequences;
      use.running += sequence.request ? 1 : 0;
      (in_cache ? use.cached_blocks : use.used_blocks) += sequence.blocks - sequence.shared.size();
      use.used_blocks -= freed.used;
      use.cached_blocks -= freed.cached;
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
    MILLRACE_CHECK(std::ranges::count(ledger_.lanes[sequence.lane].parked, &sequence) ==
                   (sequence.parked ? 1 : 0));
    MILLRACE_CHECK(!sequence.request || sequence.request->sequence == &sequence);
    MILLRACE_CHECK(sequence.phase != Phase::kLeaving || !sequence.pending_passes.empty() ||
                   sequence.forks > 0);
    MILLRACE_CHECK(in_cache == cached_.contains(sequence.cached_at));
  }
  for (const auto& [id, sequence] : sequences_) sequence.shared.count(1, sequence.phase == Phase::kCached);
  MILLRACE_CHECK(std::cmp_equal(running, ledger_.counters.running) &&
                 running + ledger_.waiting.size() <= ledger_.requests.size());
  for (const auto& [id, node] : ledger_.network.nodes()) {
    MILLRACE_CHECK(uses[id] == node.use);
    MILLRACE_CHECK(node.free_blocks() >= 0 && node.use.sequences <= node.stage.sequences);
  }
  for (std::size_t i = 0; i < ledger_.lanes.size(); ++i) {
    MILLRACE_CHECK(ledger_.lanes[i].weight == weights[i]);
    MILLRACE_CHECK(std::cmp_equal(ledger_.lanes[i].ready.size() + ledger_.lanes[i].stalled.size(), idle[i]));
  }
}

}  // namespace millrace::schedule
