#include "sim/agents.h"

#include <utility>

namespace millrace::sim {

std::int64_t Replay::turns() const {
  std::int64_t count = 0;
  for (const Conversation& conversation : conversations) count += std::ssize(conversation);
  return count;
}

std::int64_t Replay::new_tokens() const {
  std::int64_t tokens = 0;
  for (const Conversation& conversation : conversations) {
    for (const Turn& turn : conversation) tokens += turn.new_tokens();
  }
  return tokens;
}

Agents::Agents(const Replay& replay, std::uint64_t seed)
    : replay_(replay), random_(seed), progress_(replay.conversations.size()) {
  for (; begun_ < std::ssize(progress_) && (replay.agents == 0 || begun_ < replay.agents); ++begun_)
    due_.emplace(0, begun_);
  cold_ = replay.starts_warm ? begun_ : 0;
}

std::optional<double> Agents::next_due_s() const {
  return due_.empty() ? std::nullopt : std::optional(due_.begin()->first);
}

Agents::Request Agents::take() {
  const int conversation = due_.extract(due_.begin()).mapped();
  auto& [turns, prompt] = progress_[conversation];
  const Turn& turn = replay_.conversations[conversation][turns++];
  prompt.resize(turn.kept_tokens);
  while (std::ssize(prompt) < turn.lengths.prompt_tokens) prompt.push_back(random_token(random_));
  return {conversation, turns == 1, turn.lengths, prompt};
}

void Agents::end(int conversation, double now_s) {
  held_.push_back(conversation);
  if (cold_ > 0) --cold_;
  if (cold_ > 0) return;
  for (const int waiting : std::exchange(held_, {})) schedule_next_turn(waiting, now_s);
}

void Agents::schedule_next_turn(int conversation, double now_s) {
  const Conversation& turns = replay_.conversations[conversation];
  if (const std::size_t next = progress_[conversation].turns; next < turns.size()) {
    due_.emplace(now_s + turns[next].pause_s, conversation);
    return;
  }
  progress_[conversation].prompt = std::vector<Token>();
  if (begun_ < std::ssize(progress_)) due_.emplace(now_s, begun_++);
}

}  // namespace millrace::sim
