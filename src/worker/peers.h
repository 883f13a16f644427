#pragma once

#include <map>

#include "schedule/topology.h"
#include "wire/channel.h"

namespace millrace::worker {

// A worker's links to the stages that follow its own, in one model. Use it on its loop's thread only.
class Peers {
 public:
  using OnLost =
      std::function<void(schedule::StageId, const std::string& error)>;  // Frames for it may be lost.

  Peers(wire::Loop& loop, const wire::Key& key, OnLost on_lost);

  // Connects to the stages that are new, and closes the links to those no longer listed.
  void set_peers(const wire::PeersT& peers, const wire::Address& coordinator);
  // A batch can outrun the coordinator's word of the stage it goes to; it then waits for set_peers().
  void send(schedule::StageId to, wire::Frame frame);
  // Gives up on frames that have waited too long. Call it now and then.
  void expire();
  void close_links();

 private:
  struct Waiting {
    double since_s = 0;
    std::vector<wire::Frame> frames;
  };

  void connect(schedule::StageId stage, const wire::Address& address);

  wire::Loop& loop_;
  wire::Key key_;
  OnLost on_lost_;
  std::map<schedule::StageId, std::unique_ptr<wire::Channel>> outbound_;  // Null once it has failed.
  std::map<schedule::StageId, Waiting> waiting_;
};

}  // namespace millrace::worker
