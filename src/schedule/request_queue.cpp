#include "schedule/request_queue.h"

#include <algorithm>

namespace millrace::schedule {
namespace {

// How far a light user's prompts may run ahead of a heavy user's share, before they too take turns.
constexpr std::int64_t kBurstTokens = 16384;

}  // namespace

void RequestQueue::open(const Claim& claim) {
  ++sums_of(claim).open;
  if (claim.is_batch) return;
  with_priority_ += claim.priority != 0 ? 1 : 0;
  User& user = users_[claim.user];
  if (user.open == 0) {
    // A user who has been away gets no credit for the idle time.
    std::optional<std::int64_t> least;
    for (const auto& [id, other] : users_) {
      if (other.open > 0) least = std::min(other.served, least.value_or(other.served));
    }
    if (!least) std::erase_if(users_, [&](const auto& entry) { return entry.first != claim.user; });
    user.served = std::max(user.served, least.value_or(0));
    ++active_users_;
  }
  ++user.open;
}

void RequestQueue::close(const Claim& claim) {
  --sums_of(claim).open;
  if (claim.is_batch) return;
  with_priority_ -= claim.priority != 0 ? 1 : 0;
  active_users_ -= --users_.at(claim.user).open == 0 ? 1 : 0;
}

void RequestQueue::push(const QueuePosition& standing, RequestId request, int tokens) {
  line_of(standing.claim)[{standing.claim.priority, standing.arrival}] = {request, tokens};
  ++sums_of(standing.claim).requests;
  sums_of(standing.claim).tokens += tokens;
}

void RequestQueue::erase(const QueuePosition& standing) {
  const auto node = line_of(standing.claim).extract({standing.claim.priority, standing.arrival});
  if (!node) return;
  --sums_of(standing.claim).requests;
  sums_of(standing.claim).tokens -= node.mapped().tokens;
}

void RequestQueue::clear() {
  for (auto& [id, user] : users_) user.line.clear();
  batch_line_.clear();
  for (Sums* sums : {&interactive_, &batch_}) *sums = {sums->open};
}

void RequestQueue::charge(const Claim& claim, int tokens) {
  if (!claim.is_batch) users_.at(claim.user).served += tokens;
}

std::optional<RequestId> RequestQueue::front() const {
  // A user whom a waiting request outranks never goes next, since that request would only take the KV back.
  const auto gives_way = [&](const User& user) {
    return std::ranges::any_of(
        users_, [&](const auto& other) { return !other.second.line.empty() && other.second.outranks(user); });
  };
  const User* next = nullptr;
  for (const auto& [id, user] : users_) {
    if (user.line.empty()) continue;
    if ((next == nullptr || std::tie(user.served, user.open) < std::tie(next->served, next->open)) &&
        !gives_way(user))
      next = &user;
  }
  const Line& line = next != nullptr ? next->line : batch_line_;
  return line.empty() ? std::nullopt : std::optional(line.begin()->second.request);
}

bool RequestQueue::is_contested() const { return batch_.open > 0 || active_users_ > 1 || with_priority_ > 0; }

bool RequestQueue::faces_flood(const Claim& own) const {
  return !own.is_batch && std::ranges::any_of(users_, [&](const auto& entry) {
    return entry.first != own.user && outranks(own, {.user = entry.first});
  });
}

bool RequestQueue::is_behind(const QueuePosition& own, const QueuePosition& other) const {
  const auto place = [&](const QueuePosition& one) {
    return std::tuple(one.claim.is_batch, one.claim.is_batch ? 0 : users_.at(one.claim.user).served,
                      one.arrival);
  };
  return place(own) > place(other);
}

bool RequestQueue::outranks(const Claim& own, const Claim& other) const {
  if (own.is_batch || other.is_batch) return !own.is_batch;
  if (own.user == other.user) return own.priority < other.priority;
  return users_.at(own.user).outranks(users_.at(other.user));
}

bool RequestQueue::User::outranks(const User& heavy) const {
  return heavy.open > 2 * open + 1 && served < heavy.served + kBurstTokens;
}

}  // namespace millrace::schedule
