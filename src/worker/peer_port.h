#pragma once

#include <map>

#include "schedule/topology.h"
#include "wire/channel.h"
#include "worker/group_links.h"

namespace millrace::worker {

// Where other workers reach this one, for any of its models: with batches, pings, a group's pipes, or to
// fetch parts from its cache. Use it on its loop's thread only.
class PeerPort {
 public:
  PeerPort(wire::Loop& loop, const wire::Key& key, std::function<void(wire::BatchT)> on_batch);

  void listen(const wire::Address& address);
  [[nodiscard]] std::optional<wire::Address> address() const;

  // Connects to the members before this one; those after it do the same.
  std::shared_ptr<GroupLinks> join_group(const wire::AssignT& assign, const wire::Address& coordinator);
  void leave_group(schedule::StageId stage);
  void leave_groups();

 private:
  struct Group {
    std::shared_ptr<GroupLinks> links = std::make_shared<GroupLinks>();
    std::map<int, std::unique_ptr<wire::Channel>> calls;  // By member.
  };

  void adopt(std::unique_ptr<wire::Channel> channel);
  void handle(std::uint64_t visitor, wire::Message& message);

  wire::Loop& loop_;
  wire::Key key_;
  std::function<void(wire::BatchT)> on_batch_;
  std::optional<wire::Listener> listener_;
  std::map<std::uint64_t, std::unique_ptr<wire::Channel>> visitors_;
  std::uint64_t next_visitor_ = 0;
  std::map<schedule::StageId, Group> groups_;
  wire::Background disk_;
};

}  // namespace millrace::worker
