#include "schedule/turns.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

namespace millrace::schedule {
namespace {

constexpr double kUnfeltStretch = 1.12;
// This share of the streams' tokens takes longer than Lane::tail_token_gap_s. Each such token raises that
// estimate by the factor kTailStep.
constexpr double kTailShare = 0.01;
constexpr double kTailStep = 1.1;
// The longest inter-token latency of batch work, as a share of the usual time to first token. A request that
// arrives waits for only a part of that latency.
constexpr double kMostFirstTokenShare = 0.4;
constexpr int kLeastBatchTokens = 4;  // A batch with fewer tokens takes nearly as long.
// Batches stay small for this many seconds of batch work after the last interactive request.
constexpr double kVigilantS = 120;
constexpr int kLeastFloodTokens = 32;
constexpr int kUnlimited = std::numeric_limits<int>::max();

bool is_batch(const Sequence* sequence) { return sequence->request->claim.is_batch; }

}  // namespace

void Turns::expect_more_like(Lane& lane, const Request& request, int prompt_tokens) {
  if (request.claim.is_batch) return;
  const double seconds = std::max(prompt_tokens * lane.sizer.lone_token_s(0),
                                  lane.sizer.sizes({1, request.length}, 0)->token_gap_s);
  usual_first_token_s_ += (seconds - usual_first_token_s_) / (vigilant_s_ > 0 ? 8 : 1);
  vigilant_s_ = kVigilantS;
  if (!ledger_.waiting.faces_flood(request.claim)) return;
  flood_tokens_ = std::max(kLeastFloodTokens, prompt_tokens / 2);
  flooded_s_ = kVigilantS;
}

void Turns::count_batch(Lane& lane) {
  const double seconds = lane.sizes->token_gap_s / lane.sizes->batches_in_flight;
  flooded_s_ -= seconds;
  if (ledger_.waiting.open_interactive() == 0) vigilant_s_ -= seconds;

  const double tokens =
      static_cast<double>(lane.decoding - lane.decoding_batch) / lane.sizes->batches_in_flight;
  if (tokens == 0) return;
  const bool is_shared = ledger_.waiting.has_batch_work() && lane.batch_tokens > 0;
  const double token_gap_s = is_shared ? lane.unshared_token_gap_s : lane.sizes->token_gap_s;
  if (token_gap_s > lane.tail_token_gap_s) {
    lane.tail_token_gap_s = lane.tail_token_gap_s == 0
                                ? token_gap_s
                                : std::min(token_gap_s, lane.tail_token_gap_s * std::pow(kTailStep, tokens));
  } else {
    lane.tail_token_gap_s /= std::pow(kTailStep, tokens * kTailShare);
  }
}

// Returns how many tokens of batch work may go round the lane at once. Beside streams, batch work may raise
// the usual inter-token latency to what the slowest tokens take anyway. Alone, it goes in batches so short
// that a new request hardly waits for one.
int Turns::batch_allowance(Lane& lane) const {
  const int streams = lane.decoding - lane.decoding_batch;
  if (!std::ranges::all_of(lane.prefilling, is_batch) ||
      (ledger_.waiting.open_interactive() > 0 && !ledger_.waiting.empty()))
    return 0;
  if (streams == 0 && vigilant_s_ <= 0) return kUnlimited;
  const int context = static_cast<int>(lane.context / std::max(1, lane.decoding));
  const auto token_gap_s = [&](int more) {
    return lane.sizer.sizes({streams + more, context}, 0)->token_gap_s;
  };
  double most_s = kMostFirstTokenShare * usual_first_token_s_;
  if (streams > 0) {
    lane.unshared_token_gap_s = token_gap_s(0);
    const double stretch = ledger_.options.max_batch_stretch;
    most_s = std::max(std::min(kUnfeltStretch, stretch) * lane.unshared_token_gap_s,
                      std::min(lane.tail_token_gap_s, stretch * token_gap_s(1 - streams)));
  }
  int tokens = streams > 0 ? 0 : kLeastBatchTokens;
  for (int more = tokens + 1; more <= kMaxStageSequences && token_gap_s(more) <= most_s; more += 1 + more / 8)
    tokens = more;
  return tokens;
}

const Sequence* Turns::prompt_in_flood(const Lane& lane) const {
  if (flooded_s_ <= 0 || lane.prefilling.empty()) return nullptr;
  return ledger_.waiting.faces_flood(lane.prefilling.front()->request->claim) ? lane.prefilling.front()
                                                                              : nullptr;
}

// Returns the most tokens in a batch during a flood. A batch that has been sent cannot be recalled, so a
// flooding user's batches are kept short compared with other users' prompts.
int Turns::flood_allowance(const Lane& lane) const {
  return flooded_s_ > 0 && ledger_.waiting.open_interactive() > 3 && prompt_in_flood(lane) == nullptr
             ? flood_tokens_
             : kUnlimited;
}

void Turns::give_way(Lane& lane) {
  if (lane.parked.empty() && !ledger_.waiting.is_contested()) return;
  for (Sequence* sequence : std::exchange(lane.parked, {})) sequences_.set_parked(*sequence, false);
  std::ranges::stable_sort(lane.prefilling, {}, [](const Sequence* one) { return one->request->arrival; });
  lane.batch_tokens = batch_allowance(lane);

  std::vector<Claim> prompts;
  for (const Sequence* sequence : lane.prefilling) {
    if (std::ranges::count(prompts, sequence->request->claim) == 0)
      prompts.push_back(sequence->request->claim);
  }
  const auto park_if = [&](std::deque<Sequence*>& line, const auto& has_no_share) {
    std::erase_if(line, [&](Sequence* sequence) {
      if (sequence->parent != nullptr && !sequence->opened)
        return false;  // Parking a fork that has not started would keep its parent pinned too.
      const bool yields =
          is_batch(sequence) ? has_no_share() : std::ranges::any_of(prompts, [&](const Claim& own) {
            return ledger_.waiting.outranks(own, sequence->request->claim);
          });
      if (yields) sequences_.set_parked(*sequence, true);
      return yields;
    });
  };
  park_if(lane.ready, [&] { return lane.decoding_batch > lane.batch_tokens; });
  park_if(lane.prefilling, [&] { return lane.decoding_batch >= lane.batch_tokens; });
  lane.allot();
}

// Takes the KV of the youngest sequence that `request` outranks, on a stage where `is_short` says that room
// is needed.
bool Turns::preempt_for(const Request& request, const std::function<bool(const Node*)>& is_short) {
  if (!ledger_.waiting.is_contested()) return false;
  Sequence* youngest = nullptr;
  for (auto& [id, sequence] : sequences_.all()) {
    if (sequence.request == nullptr || !ledger_.waiting.outranks(request.claim, sequence.request->claim))
      continue;
    // A stage with a leaving sequence will soon have room without a preemption.
    const bool helps = std::ranges::any_of(
        sequence.nodes, [&](const Node* node) { return node->leaving == 0 && is_short(node); });
    if (helps && (youngest == nullptr || sequence.request->arrival > youngest->request->arrival))
      youngest = &sequence;
  }
  if (youngest == nullptr) return false;
  ++ledger_.counters.preemptions;
  sequences_.restart(*youngest);
  return true;
}

}  // namespace millrace::schedule
