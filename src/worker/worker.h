#pragma once

#include "wire/channel.h"
#include "worker/compute.h"
#include "worker/loader.h"
#include "worker/options.h"
#include "worker/peers.h"

namespace millrace::worker {

// Offers one device to a coordinator, and rejoins whenever the connection is lost. Use it on its loop's
// thread only, and destroy it only once the loop has stopped. What ends it for good, such as a wrong token,
// comes out of the loop as an Error.
class Worker {
 public:
  Worker(wire::Loop& loop, Options options, const wire::Key& key, std::function<void()> on_finished);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker();

  // Asks the coordinator to move its work elsewhere, and finishes when it has.
  void drain();

 private:
  void connect();
  void join();
  void handle(wire::Message& message);
  void refused(const wire::RefusedT& refusal);
  void disconnect(const std::string& cause);
  void probe(const wire::ProbeT& probe);
  void tick();
  void finish();
  void hand_over(StageId to, wire::Frame frame);  // On the compute thread.
  void send(wire::Frame frame);
  // Throws from the loop itself: a channel takes an Error in its handlers for a broken link.
  void give_up(const std::string& cause);

  wire::Loop& loop_;
  Options options_;
  wire::Key key_;
  std::function<void()> on_finished_;
  std::uint64_t instance_ = wire::random_id();

  std::unique_ptr<wire::Channel> control_;
  // Set when the connection ends, so that work begun for one coordinator never reaches the next.
  std::shared_ptr<std::atomic<bool>> disconnected_;
  bool joined_ = false;
  bool draining_ = false;
  std::string last_cause_;
  int failed_attempts_ = 0;
  int refusals_ = 0;
  wire::Timer retry_;
  wire::Timer ticker_;

  Peers peers_;
  Compute compute_;
  Loader loader_;
  std::array<wire::Background, 2> probers_;  // A dead link takes seconds to time out, and blocks only one.
  std::size_t probes_ = 0;
};

}  // namespace millrace::worker
