#include "schedule/admission.h"

#include <algorithm>
#include <utility>

namespace millrace::schedule {
namespace {

using Phase = Sequence::Phase;

// A request follows its cached prefix to a lane only while fewer prompts than this are prefilling there.
constexpr std::size_t kMaxPrefilling = 64;
constexpr double kThrottledShare = 0.05;  // Prompts slow down as this last share of a stage's KV fills.
// While fewer than one stream in this many is stalled, stalled streams wait for a request to end.
constexpr int kDecodesPerStall = 16;
constexpr std::size_t kMostOvertaking = 4;

// The KV blocks that admission may take on a stage. Running sequences keep a few to grow into.
int admissible_blocks(const Node& node) { return node.available_blocks() - (node.use.running + 1) / 2; }

bool is_welcome(const Request& request, const Lane& lane) {
  return !request.claim.is_batch ||
         (lane.parked.empty() && lane.decoding_batch + std::ssize(lane.prefilling) < lane.batch_tokens);
}

}  // namespace

// Admits strictly in the queue's order, so that a long prompt is not starved by short ones.
bool Admission::admit() {
  bool any = false;
  for (std::optional<RequestId> next;
       (next = ledger_.waiting.front()) && admit(ledger_.requests.at(*next));) {
    pace_prompts(ledger_.requests.at(*next));
    any = true;
  }
  return any;
}

// A request goes on from its longest prefix in the stages' memory, or from a longer one in the store if
// restoring that is quicker than computing the difference.
bool Admission::admit(Request& request) {
  if (sequences_.is_finishing_prefix_of(request)) return false;
  std::vector<PrefixCache::Match> forks = find_prefixes(request);
  std::optional<PrefixCache::Match> nearest = forks.empty() ? std::nullopt : std::optional(forks[0]);
  std::erase_if(forks, [&](const auto& match) { return !can_fork(request, match); });
  const bool takes_over =
      nearest && (forks.empty() || forks[0].tokens < nearest->tokens) && can_take_over(request, *nearest);
  if (!takes_over) nearest = forks.empty() ? std::nullopt : std::optional(forks[0]);
  if (saving_.is_saving_prefix_of(request, nearest ? nearest->tokens : 0)) return false;

  std::vector<Segment> stored = saving_.find(request);
  if (nearest && saving_.pays(stored, sequences_.find(nearest->sequence)->nodes, nearest->tokens))
    return admit_anywhere(request, {}, std::move(stored));
  if (takes_over) {
    // The new request's first pass could reach a stage before the order to save what it overwrites.
    if (saving_.is_saving(nearest->sequence)) return false;
    sequences_.take_over(request, *sequences_.find(nearest->sequence), nearest->tokens);
    return true;
  }
  for (const auto& match : forks) {
    Sequence& parent = *sequences_.find(match.sequence);
    const bool worth_it = 4 * match.tokens >= request.length;
    if (worth_it && ledger_.lanes[parent.lane].prefilling.size() < kMaxPrefilling &&
        std::ranges::none_of(parent.nodes,
                             [&](const Node* node) { return ledger_.network.crowded(*node); })) {
      sequences_.open(request, parent.nodes, &parent, match.tokens);
      return true;
    }
  }
  return admit_anywhere(request, forks, std::move(stored));
}

// Takes the next route that has room, preferring stages that have the stored segments on their own disks.
bool Admission::admit_anywhere(Request& request, const std::vector<PrefixCache::Match>& forks,
                               std::vector<Segment> stored) {
  const int blocks = blocks_for(request.length);
  const auto choose = [&](bool only_near) {
    return ledger_.network.choose(blocks_for(request.max_length), [&](const Link& link) {
      if (link.to == nullptr) return true;
      if (only_near &&
          (!saving_.is_near(stored[stored.size() / 2], *link.to) || ledger_.network.crowded(*link.to)))
        return false;
      return has_time(link, request) && has_room(request, *link.to, blocks);
    });
  };
  std::vector<Node*> nodes;
  if (!stored.empty()) nodes = choose(true);
  if (nodes.empty()) nodes = choose(false);
  if (nodes.empty()) {
    const auto is_short = [&](const Node* node) {
      return node->takes_sequences() && !has_room(request, *node, blocks);
    };
    return turns_.preempt_for(request, is_short) && admit(request);
  }
  const auto fork = std::ranges::find_if(
      forks, [&](const auto& match) { return sequences_.find(match.sequence)->nodes == nodes; });
  if (fork != forks.end()) {
    sequences_.open(request, std::move(nodes), sequences_.find(fork->sequence), fork->tokens);
  } else if (saving_.pays(stored, nodes, 0)) {
    sequences_.restore(request, std::move(nodes), std::move(stored));
  } else {
    sequences_.open(request, std::move(nodes), nullptr, 0);
  }
  return true;
}

std::vector<PrefixCache::Match> Admission::find_prefixes(const Request& request) const {
  if (!request.cache_group) return {};
  const auto shareable = std::span(request.tokens).first(request.length - 1);
  return ledger_.needs_snapshots ? sequences_.prefixes().find_fork_points(*request.cache_group, shareable)
                                 : sequences_.prefixes().find(*request.cache_group, shareable);
}

bool Admission::has_room(const Request& request, const Node& node, int blocks) const {
  const Lane& lane = ledger_.lanes[node.pipeline];
  return node.takes_sequences() && node.capacity_blocks >= blocks_for(request.max_length) &&
         admissible_blocks(node) >= blocks && node.available_sequences() > 0 && lane.stalled.empty() &&
         is_welcome(request, lane);
}

// A fork needs only the blocks that it does not share, but its parent cannot be evicted until it has started.
bool Admission::can_fork(const Request& request, const PrefixCache::Match& match) const {
  const Sequence& parent = *sequences_.find(match.sequence);
  const bool is_cached = parent.phase == Phase::kCached;
  const int blocks =
      blocks_for(request.length) - match.tokens / kKvBlockTokens + (is_cached ? parent.blocks : 0);
  return std::ranges::all_of(parent.nodes, [&](const Node* node) {
    return has_room(request, *node, blocks) && (!is_cached || node->available_sequences() > 1);
  });
}

// When there is no room for a fork beside a cached sequence, a conversation's next turn goes on in that
// sequence itself.
bool Admission::can_take_over(const Request& request, const PrefixCache::Match& match) const {
  const Sequence& cached = *sequences_.find(match.sequence);
  const int blocks = std::max(cached.blocks, blocks_for(request.length));
  return cached.phase == Phase::kCached && 2 * blocks_for(match.tokens) >= blocks &&
         std::ranges::all_of(cached.nodes,
                             [&](const Node* node) { return has_room(request, *node, blocks); });
}

// Whether one more prompt over this link would get a part of the next batch. Requests stay unrouted until
// then, so each goes where there is time for it when its turn comes.
bool Admission::has_time(const Link& link, const Request& request) const {
  const Lane& lane = ledger_.lanes[link.to->pipeline];
  const auto gives_way = [&](const Sequence* other) {
    return ledger_.waiting.outranks(request.claim, other->request->claim);
  };
  if (std::ranges::all_of(lane.prefilling, gives_way)) return true;
  const auto presses = [&](const Sequence* other) {
    return ledger_.waiting.outranks(other->request->claim, request.claim);
  };
  if (std::ranges::any_of(lane.prefilling, presses)) return false;
  if (lane.prefilling.size() <= kMostOvertaking && lane.may_overtake(request.length)) return true;
  const auto is_free = [&](const Resource& resource) {
    return resource.allotted == 0 || resource.allotted < lane.allowance(resource);
  };
  return lane.spare_tokens > 0 && is_free(link) && is_free(*link.to);
}

void Admission::pace_prompts(const Request& admitted) {
  const Sequence& sequence = *admitted.sequence;
  Lane& lane = ledger_.lanes[sequence.lane];
  lane.peak_pending = 0;
  turns_.expect_more_like(lane, admitted, sequence.unsent());
  double free_share = 1;
  for (const Node* node : sequence.nodes) {
    free_share = std::min(free_share, static_cast<double>(admissible_blocks(*node)) / node->capacity_blocks);
  }
  lane.kv_room += (std::max(0.0, free_share) / kThrottledShare - lane.kv_room) / 3;
  lane.allot();
}

// Resumes stalled sequences, the oldest first. Waiting for another to end wastes nothing, so only when many
// stall does the youngest sequence on the full stage give up its blocks, to be recomputed later.
void Admission::relieve(Lane& lane) {
  while (!lane.stalled.empty()) {
    Sequence& oldest = *lane.stalled.begin()->second;
    if (sequences_.grow(oldest, oldest.request->length)) {
      lane.stalled.erase(lane.stalled.begin());
      lane.ready.push_front(&oldest);
      continue;
    }
    const Node* full = *std::ranges::min_element(oldest.nodes, {}, &Node::available_blocks);
    if (turns_.preempt_for(*oldest.request, [&](const Node* node) { return node == full; })) continue;
    if (full->leaving > 0 || std::ssize(lane.stalled) * kDecodesPerStall < lane.decoding) return;
    Sequence* youngest = &oldest;
    for (Sequence* sequence : ledger_.lanes[full->pipeline].holders) {
      if (ledger_.waiting.is_behind(*sequence->request, *youngest->request) && sequence->passes(full))
        youngest = sequence;
    }
    ++ledger_.counters.preemptions;
    sequences_.restart(*youngest);
  }
}

}  // namespace millrace::schedule
