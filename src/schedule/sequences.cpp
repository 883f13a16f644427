#include <algorithm>
#include <ranges>
#include <utility>

#include "base/error.h"
#include "schedule/state.h"

namespace millrace::schedule {
namespace {

using Phase = Sequence::Phase;

constexpr std::size_t kMaxCachedSequences = 1024;
constexpr std::size_t kMaxPrefilling = 64;  // In one lane, where the prefix cache is the reason to go there.
constexpr double kThrottledShare = 0.05;    // Prompts slow down as this last share of a stage's KV fills.
constexpr int kDecodesPerStall = 16;  // While fewer than one in this many stall, they wait for an ending.
constexpr int kReplyOpeningTokens = 12;

// What admission may take: running sequences keep a little to grow into.
int admissible_blocks(const Node& node) { return node.available_blocks() - (node.use.running + 1) / 2; }

bool is_welcome(const Request& request, const Lane& lane) {
  return !request.claim.is_batch ||
         (lane.parked.empty() && lane.decoding_batch + std::ssize(lane.prefilling) < lane.batch_tokens);
}

bool passes(const Sequence& sequence, const Node* node) {
  return std::ranges::find(sequence.nodes, node) != sequence.nodes.end();
}

}  // namespace

void Scheduler::State::enqueue(Request& request) {
  if (blocks_for(request.max_length) > network.longest_blocks()) return;
  waiting.push(request, request.id, request.length);
}

// Strictly in the queue's order, so that a long prompt is not starved by short ones.
bool Scheduler::State::admit() {
  bool any = false;
  for (std::optional<RequestId> next; (next = waiting.front()) && admit(requests.at(*next));) any = true;
  return any;
}

bool Scheduler::State::admit(Request& request) {
  const int blocks = blocks_for(request.length);
  const int most_blocks = blocks_for(request.max_length);
  const auto has_room = [&](const Node* node, int needed) {
    return admissible_blocks(*node) >= needed && node->available_sequences() > 0 &&
           lanes[node->pipeline].stalled.empty() && is_welcome(request, lanes[node->pipeline]);
  };
  // A fork is counted in full, since an engine may copy the blocks, and its parent cannot be evicted
  // meanwhile.
  const auto can_fork = [&](const Sequence& parent) {
    const int needed = blocks + (parent.phase == Phase::kCached ? parent.blocks : 0);
    return std::ranges::all_of(parent.nodes, [&](const Node* node) {
      return node->active && node->capacity_blocks >= most_blocks && has_room(node, needed) &&
             (parent.phase != Phase::kCached || node->available_sequences() > 1);
    });
  };

  std::vector<PrefixCache::Match> matches;
  if (request.cache_group) {
    const auto shareable = std::span(request.tokens).first(request.length - 1);
    matches = needs_snapshots ? prefixes.find_fork_points(*request.cache_group, shareable)
                              : prefixes.find(*request.cache_group, shareable);
  }
  const std::optional<PrefixCache::Match> best = matches.empty() ? std::nullopt : std::optional(matches[0]);
  std::erase_if(matches, [&](const auto& match) { return !can_fork(sequences.at(match.sequence)); });
  if (best && (matches.empty() || matches[0].tokens < best->tokens) && take_over(request, *best)) return true;
  for (const auto& match : matches) {
    Sequence& parent = sequences.at(match.sequence);
    const bool worth_it = 4 * match.tokens >= request.length;
    if (worth_it && lanes[parent.lane].prefilling.size() < kMaxPrefilling &&
        std::ranges::none_of(parent.nodes, [&](const Node* node) { return network.crowded(*node); })) {
      open(request, parent.nodes, &parent, match.tokens);
      return true;
    }
  }

  std::vector<Node*> nodes = network.choose(most_blocks, [&](const Link& link) {
    return has_time(link, request) && (!link.to || has_room(link.to, blocks));
  });
  if (nodes.empty())
    return preempt_for(request, [&](const Node* node) { return node->active && !has_room(node, blocks); }) &&
           admit(request);
  for (const auto& match : matches) {
    Sequence& parent = sequences.at(match.sequence);
    if (parent.nodes != nodes) continue;
    open(request, std::move(nodes), &parent, match.tokens);
    return true;
  }
  open(request, std::move(nodes), nullptr, 0);
  return true;
}

// Without room for a fork beside it, a conversation's next turn goes on in the cached sequence itself.
bool Scheduler::State::take_over(Request& request, const PrefixCache::Match& match) {
  Sequence& cached_one = sequences.at(match.sequence);
  const int blocks = std::max(cached_one.blocks, blocks_for(request.length));
  const bool fits = std::ranges::all_of(cached_one.nodes, [&](const Node* node) {
    return node->active && node->capacity_blocks >= blocks_for(request.max_length) &&
           admissible_blocks(*node) >= blocks && lanes[node->pipeline].stalled.empty() &&
           is_welcome(request, lanes[node->pipeline]);
  });
  if (!fits || cached_one.phase != Phase::kCached || 2 * blocks_for(match.tokens) < blocks) return false;
  count(cached_one, -1);
  prefixes.remove(cached_one.id);
  cached_one = {.id = cached_one.id,
                .route = cached_one.route,
                .nodes = cached_one.nodes,
                .blocks = cached_one.blocks,
                .taken_over = true};
  begin(request, cached_one, match.tokens);
  return true;
}

void Scheduler::State::open(Request& request, std::vector<Node*> nodes, Sequence* parent, int shared_tokens) {
  Sequence& sequence = sequences[++last_sequence];
  sequence.id = last_sequence;
  by_id[sequence.id] = &sequence;
  sequence.nodes = std::move(nodes);
  Route route;
  int layer = 0;
  for (const Node* node : sequence.nodes) {
    route.push_back({node->stage.id, std::exchange(layer, node->stage.layers.end)});
  }
  sequence.route = std::make_shared<const Route>(std::move(route));
  if (parent) {
    if (parent->phase == Phase::kCached) set_phase(*parent, Phase::kLeaving);
    ++parent->forks;
    sequence.parent = parent;
  }
  begin(request, sequence, shared_tokens);
}

void Scheduler::State::begin(Request& request, Sequence& sequence, int shared_tokens) {
  waiting.erase(request);
  if (request.length == request.prompt_length) request.cached_tokens = shared_tokens;
  request.route = sequence.route;
  request.sequence = &sequence;
  sequence.request = &request;
  sequence.sent = shared_tokens;
  counters.cached_tokens += shared_tokens;
  plan_snapshots(sequence);
  place(sequence);
  count(sequence, 1);
  for (Node* node : sequence.nodes)
    evict(*node, [&] { return node->use.sequences <= node->stage.sequences; });
  const bool fits = grow(sequence, request.length);
  MILLRACE_CHECK(fits);

  Lane& lane = lanes[sequence.lane];
  lane.prefilling.push_back(&sequence);
  lane.peak_pending = 0;
  expect_more_like(lane, request, request.length - shared_tokens);
  double free_share = 1;
  for (const Node* node : sequence.nodes) {
    free_share = std::min(free_share, static_cast<double>(admissible_blocks(*node)) / node->capacity_blocks);
  }
  lane.kv_room += (std::max(0.0, free_share) / kThrottledShare - lane.kv_room) / 3;
  allot(lane);
}

// The next turn of a chat repeats this prompt, except perhaps for the last few tokens, which open the reply.
// And where this prompt parts from an earlier one, others will: they share a system prompt.
void Scheduler::State::plan_snapshots(Sequence& sequence) const {
  const Request& request = *sequence.request;
  if (!needs_snapshots || !request.cache_group) return;
  const int near_end = std::max(sequence.sent, request.length - kReplyOpeningTokens);
  if (near_end >= kKvBlockTokens) sequence.snapshots[kPromptSnapshot] = near_end;
  const auto common = prefixes.find(*request.cache_group, std::span(request.tokens).first(near_end));
  // It keeps the point that it starts from too, so that the point outlives the parent.
  const int branch = std::max(sequence.sent, common.empty() ? 0 : common[0].tokens);
  if (branch >= kKvBlockTokens && branch < near_end) sequence.snapshots[kBranchSnapshot] = branch;
}

// Lets later requests share the first `tokens` of a sequence that still has its request.
void Scheduler::State::offer_prefix(const Sequence& sequence, int tokens) {
  const std::optional<std::string>& group = sequence.request->cache_group;
  if (!group) return;
  prefixes.add(sequence.id, *group, std::span(sequence.request->tokens).first(tokens));
  for (const SnapshotKind kind : {kBranchSnapshot, kPromptSnapshot}) {
    if (sequence.snapshots[kind] < tokens) prefixes.add_fork_point(sequence.id, sequence.snapshots[kind]);
  }
}

// Releases the stage's cached sequences, the least recently used first, until that is enough.
void Scheduler::State::evict(const Node& node, const std::function<bool()>& enough) {
  for (auto oldest = cached.begin(); !enough();) {
    Sequence& victim = *(oldest++)->second;
    if (passes(victim, &node)) release(victim, false);
  }
}

// Ties the sequence to the network as it is now.
void Scheduler::State::place(Sequence& sequence) {
  sequence.lane = sequence.nodes.front()->pipeline;
  sequence.shortcut_s = network.shortcut_s(sequence.nodes.front(), sequence.nodes.back());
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
    note(network.link(std::exchange(previous, node), node));
    note(node);
  }
}

// Takes the blocks for `tokens` in all on every stage, evicting cached sequences as needed, or else none.
bool Scheduler::State::grow(Sequence& sequence, int tokens) {
  const int more = blocks_for(tokens) - sequence.blocks;
  if (more <= 0) return true;
  if (std::ranges::any_of(sequence.nodes,
                          [&](const Node* node) { return node->available_blocks() < more; })) {
    return false;
  }
  for (Node* node : sequence.nodes) {
    evict(*node, [&] { return node->free_blocks() >= more; });
    node->use.used_blocks += more;
  }
  sequence.blocks += more;
  return true;
}

// Resumes stalled sequences, the oldest first. Waiting for another to end wastes nothing, so only when many
// stall does the youngest sequence on the full stage give up its blocks, to be recomputed later.
void Scheduler::State::relieve(Lane& lane) {
  while (!lane.stalled.empty()) {
    Sequence& oldest = *lane.stalled.begin()->second;
    if (grow(oldest, oldest.request->length)) {
      lane.stalled.erase(lane.stalled.begin());
      lane.ready.push_front(&oldest);
      continue;
    }
    const Node* full = *std::ranges::min_element(oldest.nodes, {}, &Node::available_blocks);
    if (preempt_for(*oldest.request, [&](const Node* node) { return node == full; })) continue;
    if (full->leaving > 0 || std::ssize(lane.stalled) * kDecodesPerStall < lane.decoding) return;
    Sequence* youngest = &oldest;
    for (auto& [id, sequence] : sequences) {
      if (sequence.request && waiting.is_behind(*sequence.request, *youngest->request) &&
          passes(sequence, full))
        youngest = &sequence;
    }
    ++counters.preemptions;
    restart(*youngest);
  }
}

void Scheduler::State::restart(Sequence& sequence) {
  Request& request = *sequence.request;
  detach(sequence);
  settle(sequence);
  enqueue(request);
}

// Parts the sequence from its request. What its passes in flight bring back is ignored.
void Scheduler::State::detach(Sequence& sequence) {
  Request& request = *sequence.request;
  Lane& lane = lanes[sequence.lane];
  if (sequence.parked) {
    std::erase(lane.parked, &sequence);
  } else if (sequence.phase == Phase::kPrefilling) {
    for (Resource* resource : sequence.branches) resource->allotted = 0;
    std::erase(lane.prefilling, &sequence);
    allot(lane);
  } else if (sequence.pending_passes.empty() && lane.stalled.erase(request.arrival) == 0) {
    std::erase(lane.ready, &sequence);
  }
  offer_prefix(sequence, sequence.computed);
  if (sequence.pending_passes.empty())
    prefixes.add_fork_point(sequence.id,
                            sequence.overshot ? sequence.snapshots[kDraftSnapshot] : sequence.computed);
  set_phase(sequence, Phase::kLeaving);
  sequence.parked = false;
  if (!sequence.opened) unpin_parent(sequence);
  request.sequence = nullptr;
  sequence.request = nullptr;
}

void Scheduler::State::set_phase(Sequence& sequence, Phase phase) {
  count(sequence, -1);
  sequence.phase = phase;
  count(sequence, 1);
}

// Adds the sequence to every sum that depends on its phase, or with a `sign` of -1 takes it out.
void Scheduler::State::count(const Sequence& sequence, int sign) {
  const bool in_cache = sequence.phase == Phase::kCached;
  const bool leaving = sequence.phase == Phase::kLeaving;
  const int running = in_cache || leaving ? 0 : sign;
  for (Node* node : sequence.nodes) {
    node->use.sequences += sign;
    node->use.running += running;
    node->leaving += leaving ? sign : 0;
    (in_cache ? node->use.cached_blocks : node->use.used_blocks) += sign * sequence.blocks;
  }
  counters.running += running;
  lanes[sequence.lane].has_changed = true;
  if (sequence.phase == Phase::kDecoding && !sequence.parked) {
    lanes[sequence.lane].decoding += sign;
    lanes[sequence.lane].decoding_batch += sequence.request->claim.is_batch ? sign : 0;
    lanes[sequence.lane].context += sign * sequence.request->length;
  }
  if (in_cache && sign < 0) cached.erase(sequence.cached_at);
}

void Scheduler::State::unpin_parent(Sequence& sequence) {
  if (Sequence* parent = std::exchange(sequence.parent, nullptr)) {
    --parent->forks;
    settle(*parent);
  }
}

// Caches or releases a sequence without a request, once nothing depends on it.
void Scheduler::State::settle(Sequence& sequence) {
  if (sequence.phase != Phase::kLeaving || !sequence.pending_passes.empty() || sequence.forks > 0) return;
  if (!prefixes.contains(sequence.id) || !std::ranges::all_of(sequence.nodes, &Node::active)) {
    release(sequence, false);
    return;
  }
  set_phase(sequence, Phase::kCached);
  sequence.cached_at = ++stamps;
  cached[sequence.cached_at] = &sequence;
  if (cached.size() > kMaxCachedSequences) release(*cached.begin()->second, false);
}

void Scheduler::State::release(Sequence& sequence, bool abandoned) {
  if (sequence.opened || sequence.taken_over)
    actions.emplace_back(Release{sequence.id, sequence.route, abandoned});
  count(sequence, -1);
  prefixes.remove(sequence.id);
  by_id.erase(sequence.id);
  sequences.erase(SequenceId{sequence.id});
}

void Scheduler::State::abandon(const std::function<bool(const Node&)>& lost) {
  std::vector<Sequence*> doomed;
  for (auto& [id, sequence] : sequences) {
    if (std::ranges::none_of(sequence.nodes, [&](const Node* node) { return lost(*node); })) continue;
    sequence.parent = nullptr;  // It has the same route, so it is doomed too.
    doomed.push_back(&sequence);
  }
  for (Sequence* sequence : std::views::reverse(doomed)) {
    if (Request* request = sequence->request) {
      ++counters.reroutes;
      detach(*sequence);
      enqueue(*request);
    }
    Lane& lane = lanes[sequence->lane];
    for (const PendingPass& pending : sequence->pending_passes) {
      lane.weight -= pending.weight;
      lane.slices -= pending.slice ? 1 : 0;
    }
    release(*sequence, !sequence->pending_passes.empty() || sequence->forks > 0);
  }
}

}  // namespace millrace::schedule
