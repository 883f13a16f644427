#pragma once

#include <deque>
#include <set>

#include "coordinator/links.h"
#include "coordinator/states.h"
#include "schedule/topology.h"
#include "wire/session.h"

namespace millrace::coordinator {

using schedule::StageId;
using ModelId = std::uint32_t;  // Rises in the order in which models were added.

// What is known of one worker with one model.
struct ModelRecord {
  bool is_suited = false;  // The worker may hold the model. If not, it has not been told of it.
  bool is_measured = false;
  std::shared_ptr<const cluster::Profile> profile;  // Null for a model that is held whole.
  double host_bytes_per_s = 0;
  int max_batch_tokens = 0;
  double speed = 1;  // Of the worker's recent real work, against that profile.

  std::uint64_t tokens_processed = 0;
  std::uint64_t fetched_bytes = 0;
  double busy_s = 0;

  int failures = 0;            // In a row, to measure the model or to load it.
  std::string error;           // Of the latest failure.
  double retry_s = 0;          // The worker is not asked again before this time,
  double avoided_until_s = 0;  // and before this one only if the model cannot do without it.
};

struct Worker {
  WorkerId id = 0;
  std::string name;
  wire::JoinT join;
  WorkerState state = WorkerState::kActive;
  double state_since_s = 0;
  std::shared_ptr<wire::Session> session;  // Null in a snapshot.
  std::uint64_t session_id = 0;

  double measuring_until_s = 0;  // Planning waits for its measurements until this time at most.
  double avoided_until_s = 0;    // One that keeps dropping out is used before this time only if it is needed.
  int recent_faults = 0;         // Batches that failed and groups that broke. It is halved every minute.
  std::map<ModelId, ModelRecord> models;
  std::map<StageId, int> peers;  // The stages that it may send to, each with the bits of an activation.
  wire::StatusT status;
  double status_s = 0;  // When that arrived.

  [[nodiscard]] bool is_absent() const {
    return state == WorkerState::kSilent || state == WorkerState::kClosed;
  }
  template <typename Body>
  void send(Body body) const {
    session->send(wire::encode(std::move(body)));
  }
};

// One worker's part of a stage.
struct Member {
  WorkerId worker = 0;
  int share = 1;  // Its weight within a group.
  std::uint64_t weight_bytes = 0;
  std::uint64_t cache_bytes = 0;
  std::uint64_t device_bytes = 0;  // All that the stage takes of the worker's own memory,
  std::uint64_t host_bytes = 0;    // and of the main memory beside a GPU.
  std::uint64_t budget_bytes = 0;  // The memory that the planner was allowed to fill.

  bool operator==(const Member&) const = default;
};

// Some of a model's layers, with their KV, as the planner wants them held.
struct StageSpec {
  StageId id = 0;  // 0 until the stage is in the cluster.
  ModelId model = 0;
  LayerRange layers;
  std::vector<Member> members;  // One, or a tensor-parallel group with its leader first.
  int pipeline = 0;
  int context_tokens = 0;
  int kv_blocks = 0;
  int sequences = 0;
  int host_expert_layers = 0;
  std::uint64_t expert_cache_bytes = 0;

  [[nodiscard]] WorkerId leader() const { return members.front().worker; }
  [[nodiscard]] const Member* member(WorkerId worker) const;  // Null if the worker has no part in it.
  bool operator==(const StageSpec&) const = default;
};

struct Stage : StageSpec {
  StageState state = StageState::kPlanned;
  std::set<WorkerId> awaited;  // The members that have yet to report on the latest order.
  bool takes_memory = false;   // True from the order to load it until it is gone.
  bool is_inherited = false;   // A worker brought it from an earlier session.
  bool has_requests = false;   // As a leader that harvests was last told.
  std::map<WorkerId, wire::TransferT> transfers;

  [[nodiscard]] bool is_live() const { return state < StageState::kUnloading; }
};

// Something that an operator should know has happened.
struct Event {
  std::string kind;  // joined, lost, returned, left, refused, failed, planned or draining
  std::string worker;
  std::string detail;
  ModelId model = 0;  // 0 if it concerns every model.
  double time_s = 0;  // By the cluster's clock.
  double unix_s = 0;
};

// The actual state of the cluster: each worker, link and stage once, for all models. It only records. The
// Pool changes it, and everything else reads it.
struct Cluster {
  double now_s = 0;  // Counted in ticks, so it stands still while the coordinator is paused.
  std::map<WorkerId, Worker> workers;
  std::map<StageId, Stage> stages;
  LinkTable links;
  std::deque<Event> events;
  StageId newest_stage = 0;
  std::map<std::string, Event> departures;  // By name, the latest event of each worker that was lost or left.

  // A copy without connections, which can go to another thread.
  [[nodiscard]] Cluster snapshot() const;

  [[nodiscard]] const Stage* live_stage(StageId id) const;  // Null if it is unknown or being unloaded.
  [[nodiscard]] std::vector<const Stage*> live_stages_of(ModelId model) const;
  [[nodiscard]] bool has_member_in(const StageSpec& stage, WorkerState state) const;
  [[nodiscard]] bool is_away(const StageSpec& stage) const;  // One of its members is absent.
  // Whether the worker has measured the model, and its link to the coordinator.
  [[nodiscard]] bool is_measured(const Worker& worker, ModelId model) const;
  // Whether a measurement that could change the plan is about to come in.
  [[nodiscard]] bool is_measuring() const;

  // Sends to the leader of a stage, unless that is no longer served.
  template <typename Body>
  void send_to_stage(StageId id, Body body) const {
    if (const Stage* stage = live_stage(id)) workers.at(stage->leader()).send(std::move(body));
  }
  // Logs the event too.
  void record(Event event);
};

}  // namespace millrace::coordinator
