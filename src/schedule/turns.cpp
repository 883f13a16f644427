#include "schedule/turns.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

namespace millrace::schedule {
namespace {

constexpr double kUnfeltStretch = 1.12;
// So many of the streams' tokens take longer than `tail_loop_s`, which each of those raises by this factor.
constexpr double kTailShare = 0.01;
constexpr double kTailStep = 1.1;
// How long the loop of batch work may be beside the usual wait for a first token. A request that comes waits
// for only a part of that loop.
constexpr double kMostFirstTokenShare = 0.4;
constexpr int kLeastBatchTokens = 4;  // Fewer take nearly as long.
constexpr double kVigilantS = 120;    // Of batch work after the last interactive request.
constexpr int kLeastFloodTokens = 32;
constexpr int kUnlimited = std::numeric_limits<int>::max();

bool is_batch(const Sequence* sequence) { return sequence->request->claim.is_batch; }

}  // namespace

void Turns::expect_more_like(Lane& lane, const Request& request, int prompt_tokens) {
  if (request.claim.is_batch) return;
  const double seconds =
      std::max(prompt_tokens * lane.sizer.lone_token_s(0), lane.sizer.sizes({1, request.length}, 0)->loop_s);
  usual_first_token_s_ += (seconds - usual_first_token_s_) / (vigilant_s_ > 0 ? 8 : 1);
  vigilant_s_ = kVigilantS;
  if (!books_.waiting.faces_flood(request.claim)) return;
  flood_tokens_ = std::max(kLeastFloodTokens, prompt_tokens / 2);
  flooded_s_ = kVigilantS;
}

void Turns::count_batch(Lane& lane) {
  const double seconds = lane.sizes->loop_s / lane.sizes->window;
  flooded_s_ -= seconds;
  if (books_.waiting.open_interactive() == 0) vigilant_s_ -= seconds;

  const double tokens = static_cast<double>(lane.decoding - lane.decoding_batch) / lane.sizes->window;
  if (tokens == 0) return;
  const bool is_shared = books_.waiting.has_batch_work() && lane.batch_tokens > 0;
  const double loop_s = is_shared ? lane.unshared_loop_s : lane.sizes->loop_s;
  if (loop_s > lane.tail_loop_s) {
    lane.tail_loop_s =
        lane.tail_loop_s == 0 ? loop_s : std::min(loop_s, lane.tail_loop_s * std::pow(kTailStep, tokens));
  } else {
    lane.tail_loop_s /= std::pow(kTailStep, tokens * kTailShare);
  }
}

// How many tokens of batch work go round the lane at once. Beside streams, they may make usual gaps as long
// as the longest are anyway. Alone, they go in batches so short that a request which comes hardly waits for
// one.
int Turns::batch_allowance(Lane& lane) const {
  const int streams = lane.decoding - lane.decoding_batch;
  if (!std::ranges::all_of(lane.prefilling, is_batch) ||
      (books_.waiting.open_interactive() > 0 && !books_.waiting.empty()))
    return 0;
  if (streams == 0 && vigilant_s_ <= 0) return kUnlimited;
  const int context = static_cast<int>(lane.context / std::max(1, lane.decoding));
  const auto loop_s = [&](int more) { return lane.sizer.sizes({streams + more, context}, 0)->loop_s; };
  double most_s = kMostFirstTokenShare * usual_first_token_s_;
  if (streams > 0) {
    lane.unshared_loop_s = loop_s(0);
    const double stretch = books_.options.max_batch_stretch;
    most_s = std::max(std::min(kUnfeltStretch, stretch) * lane.unshared_loop_s,
                      std::min(lane.tail_loop_s, stretch * loop_s(1 - streams)));
  }
  int tokens = streams > 0 ? 0 : kLeastBatchTokens;
  for (int more = tokens + 1; more <= kMaxStageSequences && loop_s(more) <= most_s; more += 1 + more / 8)
    tokens = more;
  return tokens;
}

const Sequence* Turns::prompt_in_flood(const Lane& lane) const {
  if (flooded_s_ <= 0 || lane.prefilling.empty()) return nullptr;
  return books_.waiting.faces_flood(lane.prefilling.front()->request->claim) ? lane.prefilling.front()
                                                                             : nullptr;
}

// A batch that has been sent cannot be recalled, so a flood goes in batches that are short beside others'
// prompts.
int Turns::flood_allowance(const Lane& lane) const {
  return flooded_s_ > 0 && books_.waiting.open_interactive() > 3 && prompt_in_flood(lane) == nullptr
             ? flood_tokens_
             : kUnlimited;
}

void Turns::give_way(Lane& lane) {
  if (lane.parked.empty() && !books_.waiting.is_contested()) return;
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
        return false;  // Parked, it would pin its parent too.
      const bool yields =
          is_batch(sequence) ? has_no_share() : std::ranges::any_of(prompts, [&](const Claim& own) {
            return books_.waiting.outranks(own, sequence->request->claim);
          });
      if (yields) sequences_.set_parked(*sequence, true);
      return yields;
    });
  };
  park_if(lane.ready, [&] { return lane.decoding_batch > lane.batch_tokens; });
  park_if(lane.prefilling, [&] { return lane.decoding_batch >= lane.batch_tokens; });
  lane.allot();
}

// Takes the KV of the youngest sequence that is outranked, on a stage where `is_short` says that it is
// needed.
bool Turns::preempt_for(const Request& request, const std::function<bool(const Node*)>& is_short) {
  if (!books_.waiting.is_contested()) return false;
  Sequence* youngest = nullptr;
  for (auto& [id, sequence] : sequences_.all()) {
    if (sequence.request == nullptr || !books_.waiting.outranks(request.claim, sequence.request->claim))
      continue;
    // What is leaving will make room by itself.
    const bool helps = std::ranges::any_of(
        sequence.nodes, [&](const Node* node) { return node->leaving == 0 && is_short(node); });
    if (helps && (youngest == nullptr || sequence.request->arrival > youngest->request->arrival))
      youngest = &sequence;
  }
  if (youngest == nullptr) return false;
  ++books_.counters.preemptions;
  sequences_.restart(*youngest);
  return true;
}

}  // namespace millrace::schedule
