#pragma once

#include "wire/channel.h"
#include "worker/loader.h"
#include "worker/peers.h"

namespace millrace::worker {

// A worker's connection to the coordinator for one model. It rejoins whenever that is lost. Use it on its
// loop's thread only, and destroy it only once the loop has stopped and so has the Compute.
class Membership {
 public:
  struct Handlers {
    std::function<void(const std::vector<std::string>&)> on_models;
    // It will not connect again by itself. The cause is empty if it has drained.
    std::function<void(const std::string& cause)> on_end;
  };

  Membership(Premises& premises, Handlers handlers);
  Membership(const Membership&) = delete;
  Membership& operator=(const Membership&) = delete;
  ~Membership();

  // Joins for this model from now on. An empty name is the coordinator's first.
  void start(std::string model);
  // Its model has gone. It disconnects, and frees all that it holds.
  void leave();
  // Asks the coordinator to move its work elsewhere, and ends when it has.
  void drain();

  [[nodiscard]] const std::string& model() const { return model_; }
  [[nodiscard]] bool is_active() const { return active_; }

 private:
  void connect();
  void join();
  void handle(wire::Message& message);
  void refused(const wire::RefusedT& refusal);
  void disconnect(const std::string& cause);
  void probe(const wire::ProbeT& probe);
  void tick();
  void end(const std::string& cause);
  void stop();
  void hang_up();
  void embed(wire::EmbedT job);
  void hand_over(StageId to, wire::Frame frame);  // On the compute thread.
  void send(wire::Frame frame);

  Premises& premises_;
  wire::Loop& loop_ = premises_.loop;
  const Options& options_ = premises_.options;
  Compute& compute_ = premises_.compute;
  Handlers handlers_;
  std::string model_;
  bool active_ = false;

  std::unique_ptr<wire::Channel> control_;
  // Set when the connection ends, so that work begun for one coordinator never reaches the next.
  std::shared_ptr<std::atomic<bool>> disconnected_ = std::make_shared<std::atomic<bool>>();
  bool joined_ = false;
  bool draining_ = false;
  std::string last_cause_;
  int failed_attempts_ = 0;
  int refusals_ = 0;
  wire::Timer retry_;
  wire::Timer ticker_;

  Peers peers_;
  Compute::Account account_;
  Loader loader_;
  std::array<wire::Background, 2> probers_;  // A dead link takes seconds to time out, and blocks only one.
  std::size_t probes_ = 0;
};

}  // namespace millrace::worker
