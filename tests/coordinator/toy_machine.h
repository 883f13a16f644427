#pragma once

#include "cluster/footprint.h"
#include "toy_disk.h"
#include "worker/worker.h"
#include "world.h"

namespace millrace::toy {

inline const std::string kCoordinatorAddress = "coordinator";

struct GroupState;

// What all the machines of one schedule share.
struct Lab {
  World& world;
  std::vector<const cluster::Footprint*> footprints;  // By the number that is a model's metadata.
  std::map<schedule::StageId, std::shared_ptr<GroupState>> groups;
};

// The real worker on a simulated platform. It checks that the worker never holds more than its memory.
class Machine final : private worker::Platform {
 public:
  Machine(Lab& lab, std::string name, std::uint64_t memory_bytes, std::shared_ptr<Disk> disk);
  Machine(const Machine&) = delete;
  Machine& operator=(const Machine&) = delete;
  ~Machine() override { stop(false); }

  void stop(bool loses_power);
  void drain();

  [[nodiscard]] Process& process() { return *process_; }
  [[nodiscard]] bool only_drafts() const;
  [[nodiscard]] bool is_staying() const { return process_->is_alive() && !is_draining_; }
  [[nodiscard]] bool is_draining() const { return process_->is_alive() && is_draining_; }

  const std::string name;
  const std::uint64_t memory_bytes;
  const std::shared_ptr<Disk> disk;  // Null if the worker stores no conversations.
  int failing_loads = 0;             // So many of the coming measurements, fetches and loads may fail.
  int failing_batches = 0;           // So many of the coming batches fail.

 private:
  class Loader;
  class Member;

  wire::Executor& executor() override { return *process_; }
  std::unique_ptr<wire::Connection> connect(const std::string& address,
                                            wire::Connection::Handlers handlers) override;
  wire::JoinT introduce(const wire::Connection& control) override;
  store::Settings open_store() override;
  std::shared_ptr<worker::Group> join_group(const wire::AssignT& assign) override;
  void leave_group(schedule::StageId stage) override;
  std::shared_ptr<const worker::ModelLoader> measure(const wire::ModelT& model) override;
  wire::ProbedT probe(const wire::ProbeT& probe, const worker::Cancelled& cancelled) override;
  void compute(std::function<void(worker::RunQueue&)> change) override;
  worker::Meter& meter() override { return queue_->meter(); }
  void describe_side_tasks(wire::StatusT& /*status*/) const override {}

  void maybe_fail_load();
  void check_memory() const;
  void compute_at(double time_s);
  void take_turns();

  Lab& lab_;
  std::shared_ptr<Process> process_;
  const double token_s_;
  bool is_draining_ = false;
  std::shared_ptr<std::int64_t> held_bytes_ = std::make_shared<std::int64_t>();
  std::map<schedule::StageId, std::shared_ptr<Member>> groups_;

  std::vector<std::function<void(worker::RunQueue&)>> changes_;
  double busy_until_s_ = 0;
  std::optional<double> next_turn_s_;
  std::optional<worker::RunQueue> queue_;
  std::optional<worker::Worker> worker_;
};

}  // namespace millrace::toy
