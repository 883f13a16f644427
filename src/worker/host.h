#pragma once

#include "worker/compute_thread.h"
#include "worker/measurer.h"
#include "worker/peer_port.h"
#include "worker/worker.h"

namespace millrace::worker {

// A Worker on the real Platform: this machine's sockets, disk and device. Use it on its loop's thread only,
// and destroy it only once the loop has stopped.
class Host final : private Platform {
 public:
  struct Handlers {
    // Called when the worker ends. An empty cause means that it has drained. Any other is a failure that no
    // retry could help, such as a wrong token.
    std::function<void(const std::string& cause)> on_end;
    // Called when the device has stopped answering. The compute thread cannot be joined then, so the handler
    // must end or replace the process.
    std::function<void()> on_hung;
  };

  Host(wire::Loop& loop, Options options, const wire::Key& key, Handlers handlers);
  Host(const Host&) = delete;
  Host& operator=(const Host&) = delete;
  ~Host() override;

  void drain() { worker_.drain(); }

 private:
  wire::Executor& executor() override { return executor_; }
  std::unique_ptr<wire::Connection> connect(const std::string& address,
                                            wire::Connection::Handlers handlers) override;
  wire::JoinT introduce(const wire::Connection& control) override;
  store::Settings open_store() override;
  std::shared_ptr<Group> join_group(const wire::AssignT& assign) override {
    return port_.join_group(assign, options_.coordinator);
  }
  void leave_group(StageId stage) override { port_.leave_group(stage); }
  std::shared_ptr<const ModelLoader> measure(const wire::ModelT& model) override;
  wire::ProbedT probe(const wire::ProbeT& probe, const Cancelled& cancelled) override;
  void compute(std::function<void(RunQueue&)> change) override { compute_.post(std::move(change)); }
  Meter& meter() override { return compute_.meter(); }
  void describe_side_tasks(wire::StatusT& status) const override;

  [[nodiscard]] wire::Address resolve(const std::string& address) const;
  void hand_over(StageId to, wire::Frame frame);
  void tick();

  wire::Loop& loop_;
  const Options options_;
  const wire::Key key_;
  std::function<void()> on_hung_;
  Measurer measurer_;
  wire::ThreadExecutor executor_{loop_};
  ComputeThread compute_;
  PeerPort port_;
  Worker worker_;
  wire::Timer ticker_{loop_};
};

}  // namespace millrace::worker
