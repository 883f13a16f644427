// Batch work, and a user who asks for far more than another, give way. Their sequences are parked: they keep
// their KV, but batches are sized and filled as if they were not there.
#include <algorithm>
#include <limits>
#include <utility>

#include "schedule/state.h"

namespace millrace::schedule {
namespace {

// What batch work may add to the time between an interactive request's tokens, and how long its loop may be
// beside the usual wait for a first token. A request that comes waits for only a part of that loop.
constexpr double kMostGapStretch = 1.12;
constexpr double kMostFirstTokenShare = 0.4;
constexpr int kLeastBatchTokens = 4;  // Fewer take nearly as long.
constexpr double kVigilantS = 120;    // Of batch work after the last interactive request.
constexpr int kLeastFloodTokens = 32;
constexpr int kUnlimited = std::numeric_limits<int>::max();

bool is_batch(const Sequence* sequence) { return sequence->request->claim.is_batch; }

}  // namespace

void Scheduler::State::expect_more_like(Lane& lane, const Request& request, int prompt_tokens) {
  if (request.claim.is_batch) return;
  const double seconds =
      std::max(prompt_tokens * lane.sizer.lone_token_s(0), lane.sizer.sizes({1, request.length}, 0)->loop_s);
  usual_first_token_s += (seconds - usual_first_token_s) / (vigilant_s > 0 ? 8 : 1);
  vigilant_s = kVigilantS;
  if (!waiting.faces_flood(request.claim)) return;
  flood_tokens = std::max(kLeastFloodTokens, prompt_tokens / 2);
  flooded_s = kVigilantS;
}

// How many tokens of batch work go round the lane at once. Beside streams, they fill what those leave idle.
// Alone, they go in batches so short that a request which comes hardly waits for one.
int Scheduler::State::batch_allowance(Lane& lane) {
  const int streams = lane.decoding - lane.decoding_batch;
  if (!std::ranges::all_of(lane.prefilling, is_batch) || (waiting.open_interactive() > 0 && !waiting.empty()))
    return 0;
  if (streams == 0 && vigilant_s <= 0) return kUnlimited;
  const int context = static_cast<int>(lane.context / std::max(1, lane.decoding));
  const auto loop_s = [&](int more) { return lane.sizer.sizes({streams + more, context}, 0)->loop_s; };
  const double most_s =
      streams > 0 ? kMostGapStretch * loop_s(0) : kMostFirstTokenShare * usual_first_token_s;
  int tokens = streams > 0 ? 0 : kLeastBatchTokens;
  for (int more = tokens + 1; more <= kMaxStageSequences && loop_s(more) <= most_s; more += 1 + more / 8)
    tokens = more;
  return tokens;
}

const Sequence* Scheduler::State::prompt_in_flood(const Lane& lane) const {
  if (flooded_s <= 0 || lane.prefilling.empty()) return nullptr;
  return waiting.faces_flood(lane.prefilling.front()->request->claim) ? lane.prefilling.front() : nullptr;
}

// A batch that has been sent cannot be recalled, so a flood goes in batches that are short beside others'
// prompts.
int Scheduler::State::flood_allowance(const Lane& lane) const {
  return flooded_s > 0 && waiting.open_interactive() > 3 && prompt_in_flood(lane) == nullptr ? flood_tokens
                                                                                             : kUnlimited;
}

void Scheduler::State::set_parked(Sequence& sequence, bool parked) {
  Lane& lane = lanes[sequence.lane];
  count(sequence, -1);
  sequence.parked = parked;
  count(sequence, 1);
  for (Resource* resource : sequence.branches) resource->allotted = 0;
  (parked                                           ? lane.parked
   : sequence.phase == Sequence::Phase::kPrefilling ? lane.prefilling
                                                    : lane.ready)
      .push_back(&sequence);
}

void Scheduler::State::give_way(Lane& lane) {
  if (lane.parked.empty() && !waiting.is_contested()) return;
  for (Sequence* sequence : std::exchange(lane.parked, {})) set_parked(*sequence, false);
  std::ranges::stable_sort(lane.prefilling, {}, [](const Sequence* one) { return one->request->arrival; });
  lane.batch_tokens = batch_allowance(lane);

  std::vector<Claim> prompts;
  for (const Sequence* sequence : lane.prefilling) {
    if (std::ranges::count(prompts, sequence->request->claim) == 0)
      prompts.push_back(sequence->request->claim);
  }
  const auto park_if = [&](std::deque<Sequence*>& sequences, const auto& has_no_share) {
    std::erase_if(sequences, [&](Sequence* sequence) {
      if (sequence->parent != nullptr && !sequence->opened)
        return false;  // Parked, it would pin its parent too.
      const bool yields =
          is_batch(sequence) ? has_no_share() : std::ranges::any_of(prompts, [&](const Claim& own) {
            return waiting.outranks(own, sequence->request->claim);
          });
      if (yields) set_parked(*sequence, true);
      return yields;
    });
  };
  park_if(lane.ready, [&] { return lane.decoding_batch > lane.batch_tokens; });
  park_if(lane.prefilling, [&] { return lane.decoding_batch >= lane.batch_tokens; });
  allot(lane);
}

// Takes the KV of the youngest sequence that is outranked, on a stage where `is_short` says that it is
// needed.
bool Scheduler::State::preempt_for(const Request& request, const std::function<bool(const Node*)>& is_short) {
  if (!waiting.is_contested()) return false;
  Sequence* youngest = nullptr;
  for (auto& [id, sequence] : sequences) {
    if (sequence.request == nullptr || !waiting.outranks(request.claim, sequence.request->claim)) continue;
    // What is leaving will make room by itself.
    const bool helps = std::ranges::any_of(
        sequence.nodes, [&](const Node* node) { return node->leaving == 0 && is_short(node); });
    if (helps && (youngest == nullptr || sequence.request->arrival > youngest->request->arrival))
      youngest = &sequence;
  }
  if (youngest == nullptr) return false;
  ++counters.preemptions;
  restart(*youngest);
  return true;
}

}  // namespace millrace::schedule
