#include "worker/peers.h"

#include "base/error.h"
#include "base/system.h"

namespace millrace::worker {

Peers::Peers(wire::Loop& loop, const wire::Key& key, OnLost on_lost)
    : loop_(loop), key_(key), on_lost_(std::move(on_lost)) {}

void Peers::connect(schedule::StageId stage, const wire::Address& address) {
  const auto on_failure = [this, stage](const wire::Failure& failure) {
    outbound_.at(stage).reset();
    on_lost_(stage, failure.message);
  };
  auto& channel = outbound_[stage] = std::make_unique<wire::Channel>(
      loop_, key_, address, wire::Channel::Handlers{.on_message = [](auto&) {}, .on_failure = on_failure});
  if (auto waiting = waiting_.extract(stage)) {
    for (wire::Frame& frame : waiting.mapped().frames) channel->send(std::move(frame));
  }
}

void Peers::set_peers(const wire::PeersT& peers, const wire::Address& coordinator) {
  std::erase_if(outbound_, [&](const auto& link) {
    return std::ranges::none_of(peers.peers, [&](const auto& peer) { return peer->stage == link.first; });
  });
  for (const auto& peer : peers.peers) {
    if (!outbound_[peer->stage])
      connect(peer->stage, wire::Address::parse(peer->address, "a peer's address").seen_with(coordinator));
  }
}

void Peers::send(schedule::StageId to, wire::Frame frame) {
  const auto link = outbound_.find(to);
  if (link == outbound_.end()) {
    waiting_.try_emplace(to, monotonic_seconds()).first->second.frames.push_back(std::move(frame));
  } else if (link->second) {
    link->second->send(std::move(frame));
  }
}

void Peers::expire() {
  constexpr double kPatienceS = 10;
  std::erase_if(waiting_, [&](const auto& entry) {
    if (monotonic_seconds() < entry.second.since_s + kPatienceS) return false;
    on_lost_(entry.first, "its address never came");
    return true;
  });
}

void Peers::close_links() {
  outbound_.clear();
  waiting_.clear();
}

}  // namespace millrace::worker
