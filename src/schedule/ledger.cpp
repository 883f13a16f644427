#include "schedule/ledger.h"

#include <algorithm>
#include <bit>

namespace millrace::schedule {

int Lane::allowance(const Resource& resource) const {
  return sizes->allowance.empty() ? sizes->chunk_tokens : sizes->allowance[resource.index];
}

bool Lane::may_overtake(int prompt_tokens) const {
  const int ahead = prefilling.front()->unsent();
  return prompt_tokens <= ahead / 4 &&
         ahead * sizes->token_gap_s > kLongPromptS * sizes->chunk_tokens * sizes->batches_in_flight;
}

void Lane::allot() {
  for (Sequence* sequence : prefilling) {
    sequence->chunk = 0;
    for (Resource* resource : sequence->branches) resource->allotted = 0;
  }
  int allotted = 0;
  const int step =
      std::min<int>(sizer.limits().chunk_step, std::bit_floor<unsigned>(std::max(1, sizes->chunk_tokens)));
  const auto give = [&](Sequence& sequence, int parts) {
    const int wanted = std::min(sequence.unsent(), sequence.most_tokens) - sequence.chunk;
    int tokens = std::min(wanted, sizes->chunk_tokens / parts - allotted);
    for (const Resource* resource : sequence.branches) {
      tokens = std::min(tokens, allowance(*resource) / parts - resource->allotted);
    }
    if (step > 1 && tokens < wanted) {
      const int from = sequence.sent + sequence.chunk;
      const int nearest = (from + tokens + step / 2) / step * step;
      const int least = allotted == 0 && tokens > 0 ? step - from % step : 0;
      tokens = std::min(wanted, std::max(least, tokens > 0 ? nearest - from : 0));
    }
    for (Resource* resource : sequence.branches) resource->allotted += tokens;
    sequence.chunk += tokens;
    allotted += tokens;
  };
  for (Sequence* sequence : prefilling) {
    if (may_overtake(sequence->unsent())) give(*sequence, 2);
  }
  for (Sequence* sequence : prefilling) give(*sequence, 1);
  spare_tokens = std::max(0, sizes->chunk_tokens - allotted);
}

void Ledger::enqueue(Request& request) {
  request.max_length = std::min(request.wanted_length, usable_context);
  const bool fits =
      request.length < request.max_length && blocks_for(request.max_length) <= network.longest_blocks();
  if (request.awaits_resume || !fits) return;
  waiting.push(request, request.id, request.length);
}

}  // namespace millrace::schedule
