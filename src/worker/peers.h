#pragma once

#include <map>

#include "wire/session.h"
#include "worker/platform.h"

namespace millrace::worker {

// The streams of batches between this worker and its peers, in both directions. Each is a session, so a
// broken connection loses no batch. Use it on the loop's thread only.
class Peers {
 public:
  using OnLost = std::function<void(wire::LinkLostT)>;

  Peers(Platform& platform, OnLost on_lost) : platform_(platform), on_lost_(std::move(on_lost)) {}

  // Keeps a stream to each listed stage, and drops the others with whatever they have not delivered.
  void set_peers(const wire::PeersT& peers);
  // A batch can be ready before the coordinator has listed the stage that it goes to. The frame then waits
  // for set_peers().
  void send(StageId to, wire::Frame frame);
  // Takes a peer's connection, whose batches go to the run queue.
  void accept(std::unique_ptr<wire::Connection> connection, const wire::OpenStreamT& opening);
  // Forgets the streams to a stage that this worker no longer holds.
  void forget_streams_to(StageId stage);
  void clear();

  // A stream counts as lost only while the coordinator can be reached, since this machine may otherwise be
  // the one that is cut off.
  void tick(bool reaches_coordinator);

 private:
  // A stream of batches to a stage on another worker.
  struct Outbound {
    std::uint64_t id = 0;
    std::string address;     // Empty until the coordinator has listed the stage.
    bool is_wanted = false;  // Whether the stream should be kept connected.
    std::unique_ptr<wire::Connection> dialling;
    wire::Session session;
    double down_s = 0;  // How long it has been without a connection.
    std::string error = "its address never came";
  };
  // A stream of batches from another worker to a stage on this one.
  struct Inbound {
    StageId stage = 0;
    wire::Session session;
  };

  void dial(StageId stage, Outbound& stream);

  Platform& platform_;
  OnLost on_lost_;
  std::map<StageId, Outbound> outbound_;
  std::map<std::uint64_t, Inbound> inbound_;  // By the stream's id.
};

}  // namespace millrace::worker
