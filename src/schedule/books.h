#pragma once

#include <algorithm>
#include <deque>
#include <map>
#include <memory>
#include <unordered_set>
#include <vector>

#include "schedule/batch_sizer.h"
#include "schedule/guesses.h"
#include "schedule/network.h"
#include "schedule/repeats.h"
#include "schedule/request_queue.h"
#include "schedule/scheduler.h"

// The records that the parts of a Scheduler share.
namespace millrace::schedule {

struct Sequence;

// The older request is preempted last. Batch work counts as younger than all other.
struct Request : Standing {
  RequestId id = 0;
  std::vector<Token> tokens;  // Empty if only counted.
  int prompt_length = 0;
  int length = 0;  // With the tokens emitted.
  int wanted_length = 0;
  int max_length = 0;  // The same, unless the context is shorter.
  std::vector<Token> stop_tokens;
  bool lockstep = false;
  std::function<bool(Token)> screen;
  bool awaits_resume = false;
  std::optional<std::string> cache_group;
  int cached_tokens = 0;
  int undrafted = 0;  // Tokens since the last pass with drafts.
  RepeatFinder repeats;
  Guesses guesses;
  int ordered_at = 0;  // Its length when the draft model was last asked.
  bool drafter_failed = false;
  Sequence* sequence = nullptr;  // Null while it waits.
  std::shared_ptr<const Route> route;
};

// A pass that has not come back.
struct PendingPass {
  int position = 0;
  int count = 0;               // Without drafts.
  std::optional<Token> guess;  // Its first token, if the request did not have it yet.
  std::vector<Token> drafts;
  int guesses = 0;
  bool samples = false;
  bool may_chain = false;  // It was made from the guesses that the request has now.
  int run_ahead = 0;
  bool slice = false;
  int weight = 0;  // Its part of a batch, in kBatchWeight.
};

inline constexpr int kBatchWeight = 1 << 16;

struct Sequence {
  enum class Phase {
    kPrefilling,  // Part of its prompt has not been sent.
    kPrefilled,   // The last slice is in flight.
    kDecoding,
    kLeaving,  // It has no request, but passes in flight or forks that have not started.
    kCached,
  };

  SequenceId id = 0;
  Request* request = nullptr;
  Phase phase = Phase::kPrefilling;
  std::shared_ptr<const Route> route;
  std::vector<Node*> nodes;
  std::vector<Resource*> branches;  // Those of its route that only part of its pipeline's flow passes.
  int lane = 0;
  int most_tokens = 0;          // In one pass.
  double shortcut_s = 0;        // What running ahead saves on each token.
  int blocks = 0;               // On each of its stages.
  int sent = 0;                 // Of the prompt.
  int computed = 0;             // Tokens whose KV is known to be on every stage.
  int slice = 0;                // Its part of the next batch.
  bool opened = false;          // For its present request.
  bool taken_over = false;      // Its stages know it from an earlier one.
  bool awaits_guesses = false;  // Its next pass waits for the draft model.
  bool parked = false;
  std::deque<PendingPass> pending_passes;
  Sequence* parent = nullptr;  // Until its first pass is back.
  int forks = 0;               // Sequences whose `parent` it is.
  std::uint64_t cached_at = 0;
  // For a model that needs snapshots.
  Snapshots snapshots{};  // Each is taken by the pass that holds its position.
  // Its stages have run rejected drafts, and must go back to the snapshot before them.
  bool overshot = false;

  [[nodiscard]] int unsent() const { return request->length - sent; }
  [[nodiscard]] bool passes(const Node* node) const { return std::ranges::find(nodes, node) != nodes.end(); }
};

inline constexpr double kLongPromptS = 2;

// The work of one pipeline.
struct Lane {
  explicit Lane(const Pipeline& pipeline) : sizer(pipeline) {}

  [[nodiscard]] bool streams_run_alone() const { return decoding <= sizes->window; }
  // The prompt tokens of one batch that a stage or link has time for.
  [[nodiscard]] int allowance(const Resource& resource) const;
  // A prompt need not wait for a far longer one that has seconds to go.
  [[nodiscard]] bool may_overtake(int prompt_tokens) const;
  // Shares out the next batch's slice among the prompts, the oldest first; but those that may overtake the
  // oldest have first call on half of it.
  void allot();

  BatchSizer sizer;
  std::shared_ptr<const BatchSizes> sizes = std::make_shared<BatchSizes>();
  std::unordered_set<Sequence*> holders;  // Those that have a request, and KV on any of its stages.
  std::deque<Sequence*> prefilling;
  std::deque<Sequence*> ready;                 // For their next decode.
  std::map<std::uint64_t, Sequence*> stalled;  // For want of a block; by arrival.
  std::deque<Sequence*> parked;                // In neither of the first two, nor in the sums below.
  bool has_changed = true;                     // Since its sizes were chosen.
  int decoding = 0;
  int decoding_batch = 0;      // Of those, the batch work,
  int batch_tokens = 0;        // which may have so many tokens in a loop.
  double unshared_loop_s = 0;  // What the streams' loop would take without it,
  double tail_loop_s = 0;      // and has taken for all but a few of their tokens.
  std::int64_t context = 0;    // Summed over the decoding sequences.
  std::int64_t weight = 0;     // Of the passes in flight.
  int slices = 0;              // In flight.
  int spare_tokens = 0;        // Of the next batch's slice, that no prompt claims.
  double peak_pending = 0;     // The most prompt tokens that have been pending since the last admission.
  double kv_room = 1;          // Over the last few admissions; below 1 as KV runs out.
};

struct Books {
  explicit Books(Options chosen) : options(chosen) { lanes.emplace_back(network.pipelines()[0]); }

  // A request that no route could hold stays out of the queue, where it would hold up the others.
  void enqueue(const Request& request);

  Options options;
  bool needs_snapshots = false;
  Network network;
  std::vector<Lane> lanes;  // One for each of the network's pipelines.
  std::map<RequestId, Request> requests;
  RequestQueue waiting;
  Counters counters;
  std::uint64_t stamps = 0;
  std::vector<Action> actions;
};

}  // namespace millrace::schedule
