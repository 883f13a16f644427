#pragma once

#include <map>
#include <optional>
#include <set>

#include "cluster/cluster.h"
#include "coordinator/environment.h"
#include "plan/division.h"
#include "schedule/topology.h"

namespace millrace::coordinator {

using schedule::StageId;

// New for every connection of a worker. In a member's links, 0 is the coordinator.
using MemberId = std::uint64_t;

struct HeldStage {
  StageId id = 0;
  LayerRange layers;
  int pipeline = 0;
  int kv_blocks = 0;
  int sequences = 0;
  int host_expert_layers = 0;
  std::uint64_t expert_cache_bytes = 0;  // These three are as in plan::Holding.
  std::uint64_t host_bytes = 0;
  std::uint64_t added_bytes = 0;
  int context_tokens = 0;
  std::uint64_t weight_bytes = 0;
  std::uint64_t cache_bytes = 0;
  std::uint64_t device_bytes = 0;  // All that it takes of the device's memory.
  std::vector<MemberId> group;     // All who hold it, the leader first. Empty if one worker does.
  GroupShare share;
  std::optional<wire::Readiness> readiness;  // Empty while the worker is at it.
};

struct MeasuredLink {
  cluster::Link link;  // Does not exist while it is broken.
  std::string error;
  bool reviewed = false;  // See LinkReview.
};

// What the coordinator knows of one connected worker, for one model.
struct Member {
  MemberId id = 0;
  std::string name;
  wire::JoinT join;
  std::unique_ptr<Line> line;
  double joined_s = 0;
  double trusted_s = 0;  // One that keeps dropping out is not planned for until then, unless it is needed.
  bool draining = false;
  int failures = 0;

  std::shared_ptr<const cluster::Profile> profile;
  double host_bytes_per_s = 0;
  int max_batch_tokens = 0;
  std::map<MemberId, MeasuredLink> links;  // From it.
  std::set<MemberId> probing;              // Links from it that are being measured,
  std::set<MemberId> unsettled;            // and those of them that planning waits for.

  // Its part of the worker; empty for all of it. In a pool of several models, it is not planned for until it
  // has one.
  std::optional<plan::Allotment> allotment;
  bool awaits_allotment = false;

  std::optional<HeldStage> serving;
  std::optional<HeldStage> next;         // Being prepared for a new plan.
  std::map<StageId, wire::PeerT> peers;  // What it has been told that it may send to.
  std::string left_out;                  // Why the plan does not use it.
  std::uint64_t fetched_bytes = 0;
  wire::TransferT transfer;  // The latest word of it.
  bool routed = false;
  wire::StatusT status;
  double tokens_per_s = 0;

  template <typename Body>
  void send(Body body) const {
    line->send(wire::message_of(std::move(body)));
  }
  // Whether batches are sent to it: it serves alone, or leads its group.
  [[nodiscard]] bool leads() const { return serving && serving->share.member == 0; }
  [[nodiscard]] bool is_measured() const { return profile && links.contains(0); }
  [[nodiscard]] bool exceeds_allotment(const HeldStage& stage) const {
    return allotment && stage.device_bytes > allotment->memory_bytes;
  }
};

}  // namespace millrace::coordinator
