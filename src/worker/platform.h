#pragma once

#include <atomic>

#include "store/store.h"
#include "wire/connection.h"
#include "wire/executor.h"
#include "worker/run_queue.h"

namespace millrace::worker {

using Cancelled = std::atomic<bool>;  // Slow work gives up soon after this turns true.

// Fetches and loads the stages of one model, and holds its measured costs. It is used off the loop.
class ModelLoader {
 public:
  // A stage whose weights are on the worker's disk.
  struct Fetched {
    std::uint64_t bytes = 0;  // How many bytes had to be transferred.
    // Brings the stage into memory, or throws. The group is null if the worker holds the layers alone.
    std::function<Loaded(std::shared_ptr<Group>)> load;
  };

  virtual ~ModelLoader() = default;

  [[nodiscard]] virtual wire::MeasuredT costs() const = 0;
  // Throws if the weights cannot be had.
  virtual Fetched fetch(const wire::AssignT& assign, const Cancelled& cancelled,
                        std::function<void(wire::TransferT)> on_progress) const = 0;
};

// All that a Worker knows of its machine: sockets, the disk, the device and the compute thread. The seeded
// fault schedules run the same Worker on a simulated platform.
class Platform {
 public:
  virtual ~Platform() = default;

  virtual wire::Executor& executor() = 0;

  // Connects to a peer's address, or to the coordinator if `address` is empty.
  virtual std::unique_ptr<wire::Connection> connect(const std::string& address,
                                                    wire::Connection::Handlers handlers) = 0;
  // Describes the machine, with the address that peers should use given this connection to the coordinator.
  virtual wire::JoinT introduce(const wire::Connection& control) = 0;
  virtual store::Settings open_store() = 0;
  // Starts to connect to the other members of a stage's group.
  virtual std::shared_ptr<Group> join_group(const wire::AssignT& assign) = 0;
  // Breaks the stage's group, if it has one.
  virtual void leave_group(StageId stage) = 0;

  // These two are slow, are called off the loop, and throw if they fail.
  virtual std::shared_ptr<const ModelLoader> measure(const wire::ModelT& model) = 0;
  virtual wire::ProbedT probe(const wire::ProbeT& probe, const Cancelled& cancelled) = 0;

  // Makes a change to the run queue between two batches, in the order of the calls. The platform must pass
  // the frames that the queue sends to Worker::send().
  virtual void compute(std::function<void(RunQueue&)> change) = 0;
  virtual Meter& meter() = 0;
  virtual void describe_side_tasks(wire::StatusT& status) const = 0;
};

// The executor's lanes in a worker: first the device's lane, then kProbeLanes lanes for measuring links, then
// kFetchLanes lanes for fetching weights, and then the store's. With several of each, one dead link or one
// long download holds up little else.
inline constexpr int kDeviceLane = 0;  // Measures, loads and frees.
inline constexpr int kProbeLanes = 2;
inline constexpr int kFetchLanes = 4;
inline constexpr int kFirstStoreLane = 1 + kProbeLanes + kFetchLanes;

}  // namespace millrace::worker
