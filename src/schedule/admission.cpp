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

bool Admission::admit(Request& request) {
  if (sequences_.is_finishing_prefix_of(request)) return false;
  const int blocks = blocks_for(request.length);
  const int most_blocks = blocks_for(request.max_length);
  const auto has_room = [&](const Node* node, int needed) {
    return admissible_blocks(*node) >= needed && node->available_sequences() > 0 &&
           ledger_.lanes[node->pipeline].stalled.empty() &&
           is_welcome(request, ledger_.lanes[node->pipeline]);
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
    matches = ledger_.needs_snapshots
                  ? sequences_.prefixes().find_fork_points(*request.cache_group, shareable)
                  : sequences_.prefixes().find(*request.cache_group, shareable);
  }
  const std::optional<PrefixCache::Match> best = matches.empty() ? std::nullopt : std::optional(matches[0]);
  std::erase_if(matches, [&](const auto& match) { return !can_fork(sequences_.all().at(match.sequence)); });
  if (best && (matches.empty() || matches[0].tokens < best->tokens) && take_over(request, *best)) return true;
  for (const auto& match : matches) {
    Sequence& parent = sequences_.all().at(match.sequence);
    const bool worth_it = 4 * match.tokens >= request.length;
    if (worth_it && ledger_.lanes[parent.lane].prefilling.size() < kMaxPrefilling &&
        std::ranges::none_of(parent.nodes,
                             [&](const Node* node) { return ledger_.network.crowded(*node); })) {
      sequences_.open(request, parent.nodes, &parent, match.tokens);
      return true;
    }
  }

  std::vector<Node*> nodes = ledger_.network.choose(most_blocks, [&](const Link& link) {
    return has_time(link, request) && (!link.to || has_room(link.to, blocks));
  });
  if (nodes.empty())
    return turns_.preempt_for(request, [&](const Node* node) {
      return node->active && !has_room(node, blocks);
    }) && admit(request);
  for (const auto& match : matches) {
    Sequence& parent = sequences_.all().at(match.sequence);
    if (parent.nodes != nodes) continue;
    sequences_.open(request, std::move(nodes), &parent, match.tokens);
    return true;
  }
  sequences_.open(request, std::move(nodes), nullptr, 0);
  return true;
}

// When there is no room for a fork beside a cached sequence, a conversation's next turn goes on in that
// sequence itself.
bool Admission::take_over(Request& request, const PrefixCache::Match& match) {
  Sequence& cached_one = sequences_.all().at(match.sequence);
  const int blocks = std::max(cached_one.blocks, blocks_for(request.length));
  const bool fits = std::ranges::all_of(cached_one.nodes, [&](const Node* node) {
    return node->active && node->capacity_blocks >= blocks_for(request.max_length) &&
           admissible_blocks(*node) >= blocks && ledger_.lanes[node->pipeline].stalled.empty() &&
           is_welcome(request, ledger_.lanes[node->pipeline]);
  });
  if (!fits || cached_one.phase != Phase::kCached || 2 * blocks_for(match.tokens) < blocks) return false;
  sequences_.take_over(request, cached_one, match.tokens);
  return true;
}

// Whether one more prompt over this link would get a part of the next batch. Requests stay unrouted until
// then, so each goes where there is time for it when its turn comes.
bool Admission::has_time(const Link& link, const Request& request) const {
  if (!link.to) return true;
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
