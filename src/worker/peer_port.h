#pragma once

#include <map>

#include "schedule/topology.h"
#include "wire/channel.h"
#include "worker/group_links.h"

namespace millrace::worker {

// Where other workers reach this one: with streams of batches, pings, a group's pipes, or to fetch parts from
// its cache and segments from its store. Use it on its loop's thread only.
class PeerPort {
 public:
  using OnStream = std::function<void(std::unique_ptr<wire::Connection>, const wire::Message& first)>;

  PeerPort(wire::Loop& loop, const wire::Key& key, OnStream on_stream, GroupLinks::TakeTurn take_turn);

  void listen(const wire::Address& address);
  [[nodiscard]] std::optional<wire::Address> address() const;

  // Connects to the group's members with a lower index. Those with a higher index connect to this worker.
  std::shared_ptr<GroupLinks> join_group(const wire::AssignT& assign, const wire::Address& coordinator);
  void leave_group(schedule::StageId stage);

 private:
  // This worker's connections within one group.
  struct Membership {
    std::shared_ptr<GroupLinks> links;
    // The connections that this worker opened, by the other member's index.
    std::map<int, std::unique_ptr<wire::Channel>> calls;
  };

  Membership& membership_of(schedule::StageId stage);
  void adopt(std::unique_ptr<wire::Channel> channel);
  void handle(std::uint64_t visitor, wire::Message& message);

  wire::Loop& loop_;
  wire::Key key_;
  OnStream on_stream_;
  GroupLinks::TakeTurn take_turn_;
  std::optional<wire::Listener> listener_;
  std::map<std::uint64_t, std::unique_ptr<wire::Channel>> visitors_;
  std::uint64_t next_visitor_ = 0;
  std::map<schedule::StageId, Membership> groups_;
  wire::Background disk_;
};

}  // namespace millrace::worker
