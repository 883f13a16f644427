#include "coordinator/queue_limit.h"

namespace millrace::coordinator {
namespace {

constexpr std::int64_t kMaxQueuedTokens = 16'000'000;

}  // namespace

bool QueueLimit::has_room(const Turn& turn) const {
  const auto is_within = [&](Queued queued, std::int64_t parts) {
    return queued.requests * parts < max_requests_ && queued.tokens * parts <= kMaxQueuedTokens;
  };
  const auto own = by_user_.find(turn.user);
  return turn.is_batch || own == by_user_.end() || is_within(all_, 1) ||
         is_within(own->second, std::ssize(by_user_));
}

void QueueLimit::count(const Turn& turn, int requests, std::int64_t tokens) {
  if (turn.is_batch) return;
  for (Queued* queued : {&by_user_[turn.user], &all_}) {
    queued->requests += requests;
    queued->tokens += tokens;
  }
  if (by_user_[turn.user].requests == 0) by_user_.erase(turn.user);
}

}  // namespace millrace::coordinator
