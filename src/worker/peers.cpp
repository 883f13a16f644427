#include "worker/peers.h"

#include <sstream>

#include "base/error.h"
#include "base/system.h"

namespace millrace::worker {

Peers::Peers(wire::Loop& loop, const wire::Key& key, Handlers handlers)
    : loop_(loop), key_(key), handlers_(std::move(handlers)) {}

void Peers::listen(const wire::Address& address) {
  listener_.emplace(loop_, key_, address, [this](auto channel) { adopt(std::move(channel)); });
}

std::optional<wire::Address> Peers::address() const {
  return listener_ ? std::optional(listener_->address()) : std::nullopt;
}

void Peers::adopt(std::unique_ptr<wire::Channel> channel) {
  schedule::StageId stage = 0;
  if (int member = 0; std::istringstream(channel->purpose()) >> stage >> member)
    return groups_[stage].links->attach(member, channel->detach());
  const auto link = inbound_.insert(inbound_.end(), std::move(channel));
  const auto on_message = [this, link](wire::Message& message) {
    if (wire::BatchT* batch = message.AsBatch()) return handlers_.on_batch(std::move(*batch));
    if (message.AsPing() != nullptr) return (*link)->send(wire::encode(wire::PingT{}));
    (*link)->send_last(
        wire::encode(wire::RefusedT{.reason = "this is a worker's port, not the coordinator's"}));
    inbound_.erase(link);
  };
  // The sender is the one to report a broken link: only it knows whether the link is still needed.
  (*link)->set_handlers(
      {.on_message = on_message, .on_failure = [this, link](const auto&) { inbound_.erase(link); }});
}

void Peers::connect(schedule::StageId stage, const wire::Address& address) {
  const auto on_failure = [this, stage](const wire::Failure& failure) {
    outbound_.at(stage).reset();
    handlers_.on_lost(stage, failure.message);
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
    handlers_.on_lost(entry.first, "its address never came");
    return true;
  });
}

void Peers::close_links() {
  inbound_.clear();
  outbound_.clear();
  waiting_.clear();
  while (!groups_.empty()) leave_group(groups_.begin()->first);
}

std::shared_ptr<GroupLinks> Peers::join_group(const wire::AssignT& assign, const wire::Address& coordinator) {
  Group& group = groups_[assign.stage];
  group.links->set_share(wire::share_in(assign.share));
  for (int member = 0; member < assign.share->member; ++member) {
    const wire::Channel::Handlers handlers{
        .on_open = [&group, member] { group.links->attach(member, group.calls.at(member)->detach()); },
        .on_message = [](auto&) {},
        .on_failure = [&group](const wire::Failure& failure) { group.links->fail(failure.message); }};
    group.calls[member] = std::make_unique<wire::Channel>(
        loop_, key_, wire::Address::parse(assign.members[member], "a peer's address").seen_with(coordinator),
        handlers, std::format(" {} {}", assign.stage, assign.share->member));
  }
  return group.links;
}

void Peers::leave_group(schedule::StageId stage) {
  if (const auto group = groups_.extract(stage)) group.mapped().links->fail("it was dissolved");
}

}  // namespace millrace::worker
