#pragma once

#include <list>
#include <map>

#include "schedule/topology.h"
#include "wire/channel.h"
#include "worker/group_links.h"

namespace millrace::worker {

// A worker's links to and from other workers. Use it on its loop's thread only.
class Peers {
 public:
  struct Handlers {
    std::function<void(wire::BatchT)> on_batch;
    std::function<void(schedule::StageId, const std::string& error)> on_lost;  // Frames for it may be lost.
  };

  Peers(wire::Loop& loop, const wire::Key& key, Handlers handlers);

  void listen(const wire::Address& address);
  [[nodiscard]] std::optional<wire::Address> address() const;

  // Connects to the stages that are new, and closes the links to those no longer listed.
  void set_peers(const wire::PeersT& peers, const wire::Address& coordinator);
  // A batch can outrun the coordinator's word of the stage it goes to; it then waits for set_peers().
  void send(schedule::StageId to, wire::Frame frame);
  // Gives up on frames that have waited too long. Call it now and then.
  void expire();
  void close_links();

  // Connects to the members before this one; those after it do the same.
  std::shared_ptr<GroupLinks> join_group(const wire::AssignT& assign, const wire::Address& coordinator);
  void leave_group(schedule::StageId stage);

 private:
  struct Waiting {
    double since_s = 0;
    std::vector<wire::Frame> frames;
  };

  struct Group {
    std::shared_ptr<GroupLinks> links = std::make_shared<GroupLinks>();
    std::map<int, std::unique_ptr<wire::Channel>> calls;  // By member.
  };

  void adopt(std::unique_ptr<wire::Channel> channel);
  void connect(schedule::StageId stage, const wire::Address& address);

  wire::Loop& loop_;
  wire::Key key_;
  Handlers handlers_;
  std::optional<wire::Listener> listener_;
  std::list<std::unique_ptr<wire::Channel>> inbound_;
  std::map<schedule::StageId, std::unique_ptr<wire::Channel>> outbound_;  // Null once it has failed.
  std::map<schedule::StageId, Waiting> waiting_;
  std::map<schedule::StageId, Group> groups_;
};

}  // namespace millrace::worker
