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
  // Whether the worker may hold the model. If not, the model is never introduced to it.
  bool is_suited = false;
  bool is_measured = false;
  std::shared_ptr<const cluster::Profile> profile;  // Null for a model that is held whole.
  double host_bytes_per_s = 0;
  int max_batch_tokens = 0;
  double speed = 1;  // The speed of the worker's recent real work, as a multiple of what `profile` predicts.

  std::uint64_t tokens_processed = 0;
  std::uint64_t fetched_bytes = 0;
  double busy_s = 0;

  int failures = 0;   // How many times in a row the worker has failed with this model.
  std::string error;  // The message of the latest failure.
  // After a failure, the worker is not asked to measure or fetch the model before this time.
  double retry_s = 0;
  // Until this time, plans use the worker only if the model cannot do without it.
  double avoided_until_s = 0;
};

// The coordinator's record of one worker that has joined.
struct Worker {
  WorkerId id = 0;
  std::string name;
  wire::JoinT join;
  WorkerState state = WorkerState::kActive;
  double state_since_s = 0;
  std::shared_ptr<wire::Session> session;  // Null in a snapshot.
  std::uint64_t session_id = 0;

  double measuring_until_s = 0;  // Planning waits for its measurements until this time at most.
  double avoided_until_s = 0;    // The end of the probation of a worker that keeps dropping out.
  int recent_faults = 0;         // Counts failed batches and broken groups, and is halved every minute.
  std::map<ModelId, ModelRecord> models;
  // The stages that the worker may send to, each with the bits per activation on that link.
  std::map<StageId, int> peers;
  std::uint64_t stored_bytes = 0;  // What its store of conversations holds, and may hold.
  std::uint64_t store_limit_bytes = 0;
  wire::StatusT status;
  double status_s = 0;  // When `status` arrived.

  [[nodiscard]] bool is_absent() const {
    return state == WorkerState::kSilent || state == WorkerState::kClosed;
  }
  [[nodiscard]] bool has_store() const { return !join.store_disk.empty(); }
  template <typename Body>
  void send(Body body) const {
    session->send(wire::encode(std::move(body)));
  }
};

// One worker's part of a stage.
struct Member {
  WorkerId worker = 0;
  int share = 1;  // The member's share of each layer, relative to the other members' shares.
  std::uint64_t weight_bytes = 0;
  std::uint64_t cache_bytes = 0;
  std::uint64_t device_bytes = 0;  // All that the stage takes of the memory of the worker's device.
  std::uint64_t host_bytes = 0;    // What the stage takes of the main memory beside a GPU.
  std::uint64_t budget_bytes = 0;  // The memory that the planner was allowed to fill.

  bool operator==(const Member&) const = default;
};

// Some of a model's layers, with their KV, as the planner wants them held.
struct StageSpec {
  StageId id = 0;  // 0 until the stage is in the cluster.
  ModelId model = 0;
  LayerRange layers;
  std::vector<Member> members;  // One worker, or a tensor-parallel group with its leader first.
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

// A stage in the cluster: what the planner specified, and how far its workers have got with it.
struct Stage : StageSpec {
  StageState state = StageState::kPlanned;
  std::set<WorkerId> awaited;  // The members that have yet to report on the latest order.
  bool takes_memory = false;   // True from the order to load it until it is gone.
  bool is_inherited = false;   // A worker already held the stage when it joined.
  // What the leader was last told in an Occupancy message, which only workers that harvest get.
  bool has_requests = false;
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
  [[nodiscard]] bool is_away(const StageSpec& stage) const;  // Whether any member is absent.
  // Whether the worker has measured the model, and its link to the coordinator.
  [[nodiscard]] bool is_measured(const Worker& worker, ModelId model) const;
  // Whether a measurement that could change the plan is about to come in.
  [[nodiscard]] bool is_measuring() const;
  [[nodiscard]] bool has_both_ends(LinkEnds link) const;  // Neither end of the link is an absent worker.

  // Sends to the leader of a stage, unless the stage is unknown or being unloaded.
  template <typename Body>
  void send_to_stage(StageId id, Body body) const {
    if (const Stage* stage = live_stage(id)) workers.at(stage->leader()).send(std::move(body));
  }
  // Adds the event to `events`, and writes it to the log.
  void record(Event event);
};

}  // namespace millrace::coordinator
