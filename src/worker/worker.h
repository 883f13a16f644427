#pragma once

#include "worker/conversations.h"
#include "worker/peers.h"
#include "worker/stages.h"

namespace millrace::worker {

// A worker's side of the protocol, for all of the coordinator's models over one connection. If the connection
// is lost, the worker keeps everything and connects again, and the session goes on if the coordinator still
// knows it. The class touches no clock, socket or thread itself. Use it on the loop's thread only.
class Worker {
 public:
  // `on_end` is called when the worker will not connect again. Its cause is empty after a drain.
  Worker(Platform& platform, std::function<void(const std::string& cause)> on_end);

  // Call this every wire::kTickS.
  void tick();
  // Asks the coordinator to move the work elsewhere, and ends once it has.
  void drain();
  // Gives up all slow work, before the platform's threads are stopped.
  void cancel_all();

  // Takes a frame from the run queue, for a peer's stage or schedule::kCoordinator.
  void send(StageId to, wire::Frame frame);
  // Takes a connection that a peer has begun with `first`, which is an OpenStream or a FetchKv.
  void accept(std::unique_ptr<wire::Connection> connection, const wire::Message& first);

 private:
  void connect();
  void join();
  void receive(wire::Message& message);
  void welcomed(const wire::WelcomeT& welcome);
  void refused(const wire::RefusedT& refusal);
  void handle(wire::Message& message);
  void set_peers(const wire::PeersT& peers);
  void probe(const wire::ProbeT& probe);
  void send_status();
  void disconnect(const std::string& cause);
  void end(const std::string& cause);

  Platform& platform_;
  wire::Executor& executor_ = platform_.executor();
  std::function<void(const std::string&)> on_end_;  // Null once the worker has ended.
  const std::uint64_t instance_ = executor_.random_id();
  const double started_s_ = executor_.now_s();

  // The connection to the coordinator until Welcome arrives; `session_` then takes it over.
  std::unique_ptr<wire::Connection> joining_;
  wire::Session session_;
  std::uint64_t session_id_ = 0;
  // Set when the session ends, so that a probe that was begun for one coordinator never reaches the next.
  std::shared_ptr<Cancelled> session_has_ended_ = std::make_shared<Cancelled>();
  std::string last_cause_;
  int failed_attempts_ = 0;
  int refusals_ = 0;
  int probes_ = 0;
  // If set, Status is sent often even while no stage works, since side tasks may be making progress.
  bool harvests_ = false;

  // These times are counted in ticks.
  double until_retry_s_ = 0;
  double since_status_s_ = 0;
  std::optional<double> draining_s_;
  double status_s_ = started_s_;  // When the last Status was sent, by the clock.

  Peers peers_;
  Stages stages_;
  Conversations conversations_;
};

}  // namespace millrace::worker
