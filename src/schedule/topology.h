#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <vector>

#include "base/load.h"
#include "base/types.h"
#include "schedule/catalog.h"

namespace millrace::schedule {

// Names one worker holding one range of layers with one KV pool. An id is never used for anything else.
using StageId = std::uint32_t;
inline constexpr StageId kCoordinator = std::numeric_limits<StageId>::max();

// A GPU's attention pads each sequence's keys to a multiple of this many tokens.
inline constexpr int kGpuChunkStep = 256;

// The most that a stage takes in one run.
struct BatchLimits {
  int tokens = 2048;
  int decodes = 2048;
  // A GPU replays a graph only for a shape that recurs, so its prefill chunks end at multiples of this many
  // tokens, or of the largest power of two that fits in the chunk.
  int chunk_step = 1;
};

// Where a stage's conversations are stored, and what it costs to bring one back.
struct StageStore {
  HolderId holder = 0;             // Sequences are saved only on a route whose stages all have a holder.
  double token_bytes = 0;          // The KV of one token, in all of the stage's layers.
  double state_bytes = 0;          // The windows and recurrent states in a checkpoint.
  double fetch_bytes_per_s = 1e8;  // From other workers.

  [[nodiscard]] double bytes_of(const Segment& segment) const {
    return (segment.end - segment.begin) * token_bytes + (segment.is_checkpoint ? state_bytes : 0);
  }
};

struct Stage {
  StageId id = 0;
  LayerRange layers;
  int kv_blocks = 0;
  // Seconds for one run through all its layers, with the embedding and the head if it holds them.
  std::function<double(const Load&)> seconds;
  BatchLimits limits;
  int sequences = kMaxStageSequences;  // The most sequences that the stage holds, running and cached.
  // The stage's machine is away, and may come back with its KV. Such a stage lies on no edge. The sequences
  // that pass it stay in the prefix cache, and its requests stay too unless there is another route.
  bool is_away = false;
  StageStore store;
};

// A link that routes may take. It leads from the coordinator to a stage that holds layer 0, from a stage that
// holds the last layer to the coordinator, or between stages where `to` holds the layer at which `from` ends.
struct Edge {
  StageId from = kCoordinator;
  StageId to = kCoordinator;
  // The edge's weight in routing. An edge without flow is a spare, taken when no other will do.
  double flow = 0;
  double latency_s = 0;  // One way.
  double token_s = 0;    // How long one token occupies the link.
};

// A stage that is listed but lies on no path of edges is draining: it gets no new sequence, and those it has
// move off if there is another route, or else finish there. A stage that is not listed is gone.
struct Topology {
  int layers = 0;
  std::vector<Stage> stages;
  std::vector<Edge> edges;
  // The links from last stages back to other first stages, over which run-ahead may be used. A stage can
  // always return to itself.
  std::vector<Edge> returns;
  // A sequence can be forked, or rolled back, only at its end or at a snapshot.
  bool needs_snapshots = false;
  int context = 0;  // If set, a request ends at this length, as if out of tokens.
  // If set, these stages can hold no longer a request than this. One that reaches it waits for another
  // topology.
  int usable_context = 0;
};

struct Hop {
  StageId stage = 0;
  int layer = 0;  // The layer at which the sequence enters the stage.

  bool operator==(const Hop&) const = default;
};
using Route = std::vector<Hop>;

}  // namespace millrace::schedule
