#include "worker/peer_port.h"

#include <sstream>

#include "wire/client.h"
#include "worker/part_cache.h"

namespace millrace::worker {

PeerPort::PeerPort(wire::Loop& loop, const wire::Key& key, OnStream on_stream, GroupLinks::TakeTurn take_turn)
    : loop_(loop), key_(key), on_stream_(std::move(on_stream)), take_turn_(std::move(take_turn)) {}

PeerPort::Membership& PeerPort::membership_of(schedule::StageId stage) {
  Membership& group = groups_[stage];
  if (!group.links) group.links = std::make_shared<GroupLinks>(take_turn_);
  return group;
}

void PeerPort::listen(const wire::Address& address) {
  listener_.emplace(loop_, key_, address, [this](auto channel) { adopt(std::move(channel)); });
}

std::optional<wire::Address> PeerPort::address() const {
  return listener_ ? std::optional(listener_->address()) : std::nullopt;
}

void PeerPort::adopt(std::unique_ptr<wire::Channel> channel) {
  schedule::StageId stage = 0;
  if (int member = 0; std::istringstream(channel->purpose()) >> stage >> member)
    return membership_of(stage).links->attach(member, channel->detach());
  const std::uint64_t visitor = next_visitor_++;
  channel->set_handlers({.on_message = [this, visitor](wire::Message& message) { handle(visitor, message); },
                         .on_failure = [this, visitor](const auto&) { visitors_.erase(visitor); }});
  visitors_[visitor] = std::move(channel);
}

void PeerPort::handle(std::uint64_t visitor, wire::Message& message) {
  if (message.AsOpenStream() != nullptr || message.AsFetchKv() != nullptr)
    return on_stream_(std::move(visitors_.extract(visitor).mapped()), message);
  wire::Channel& channel = *visitors_.at(visitor);
  if (message.AsPing() != nullptr) return channel.send(wire::encode(wire::PingT{}));
  if (const wire::FetchT* fetch = message.AsFetch()) {
    channel.set_patience(wire::kClientPatienceS);
    return disk_.post([this, visitor, fetch = *fetch] {
      loop_.post([this, visitor, frame = answer_from_cache(fetch)]() mutable {
        if (visitors_.contains(visitor)) visitors_.at(visitor)->send(std::move(frame));
      });
    });
  }
  channel.send_last(wire::encode(wire::RefusedT{.reason = "this is a worker's port, not the coordinator's"}));
  visitors_.erase(visitor);
}

std::shared_ptr<GroupLinks> PeerPort::join_group(const wire::AssignT& assign,
                                                 const wire::Address& coordinator) {
  Membership& group = membership_of(assign.stage);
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

void PeerPort::leave_group(schedule::StageId stage) {
  if (const auto group = groups_.extract(stage)) group.mapped().links->fail("it was dissolved");
}

}  // namespace millrace::worker
