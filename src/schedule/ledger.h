#pragma once

#include <algorithm>
#include <deque>
#include <limits>
#include <map>
#include <memory>
#include <unordered_set>
#include <vector>

#include "base/shared_blocks.h"
#include "schedule/batch_sizer.h"
#include "schedule/guesses.h"
#include "schedule/network.h"
#include "schedule/repeats.h"
#include "schedule/request_queue.h"
#include "schedule/scheduler.h"
#include "schedule/segment_chain.h"

// The records that the parts of a Scheduler share.
namespace millrace::schedule {

struct Sequence;

// A request, from its submission to its end. Older requests are preempted last, and batch work counts as
// younger than all other work.
struct Request : QueuePosition {
  RequestId id = 0;
  std::vector<Token> tokens;  // The prompt and the reply so far. Empty if the request gave only a count.
  int prompt_length = 0;
  int length = 0;  // The prompt's tokens plus the tokens emitted so far.
  int wanted_length = 0;
  int max_length = 0;  // Equals `wanted_length`, unless the usable context is shorter.
  std::vector<Token> stop_tokens;
  bool lockstep = false;
  std::function<bool(Token)> screen;
  bool awaits_resume = false;
  std::optional<std::string> cache_group;
  int cached_tokens = 0;
  int system_tokens = 0;
  std::optional<SegmentChain> chain;  // Made when the store is first asked about the request.
  // After a restore has failed, the next one stops before the segment that could not be had.
  int restorable_tokens = std::numeric_limits<int>::max();
  int failed_restores = 0;
  int undrafted = 0;  // Tokens since the last pass with drafts.
  RepeatFinder repeats;
  Guesses guesses;
  int ordered_at = 0;            // The request's length when the draft model was last asked.
  int drafter_rests_until = 0;   // After the draft model gave no tokens, it is next asked at this length.
  Sequence* sequence = nullptr;  // Null while the request waits.
  std::shared_ptr<const Route> route;
};

// A pass that has not come back.
struct PendingPass {
  int position = 0;
  int count = 0;  // The pass's tokens, not counting `drafts`.
  // The pass's first token, if that is a draft token which the request did not have yet.
  std::optional<Token> guess;
  std::vector<Token> drafts;
  int guesses = 0;
  bool samples = false;
  // The pass was made from the request's current draft tokens, so a guessed pass may follow it.
  bool may_chain = false;
  int run_ahead = 0;
  bool chunk = false;
  int weight = 0;  // The pass's share of its batch, where a whole batch is kBatchWeight.
};

// The next turn of a chat repeats a prompt except perhaps for this many last tokens, which open the reply.
inline constexpr int kReplyOpeningTokens = 12;

inline constexpr int kBatchWeight = 1 << 16;

// One attempt at a request on one route, and the KV that it holds there. It may outlive the request as a
// cached prefix.
struct Sequence {
  enum class Phase {
    kRestoring,   // Its stages are reading its first tokens from the store.
    kPrefilling,  // Part of its prompt has not been sent.
    kPrefilled,   // The last prefill chunk is in flight.
    kDecoding,
    kLeaving,  // The sequence has no request, but still has passes in flight or forks that have not started.
    kCached,
  };

  SequenceId id = 0;
  Request* request = nullptr;
  Phase phase = Phase::kPrefilling;
  std::shared_ptr<const Route> route;
  std::vector<Node*> nodes;
  // The stages and links of the route that carry only part of the pipeline's flow.
  std::vector<Resource*> branches;
  int lane = 0;
  int most_tokens = 0;    // The most tokens that one pass may hold.
  double shortcut_s = 0;  // The seconds that running ahead saves on each token.
  int blocks = 0;         // The KV blocks held on each stage of the route, shared ones too.
  SharedBlocks shared;
  int sent = 0;             // The prompt tokens that have been sent, or were found in the prefix cache.
  int computed = 0;         // Tokens whose KV is known to be on every stage.
  int chunk = 0;            // The prompt tokens allotted to this sequence in the next batch.
  bool opened = false;      // A pass has been sent for the current request.
  bool taken_over = false;  // The stages already know this sequence, from an earlier request or a Restore.
  bool awaits_guesses = false;  // The next pass waits for the draft model.
  bool parked = false;
  std::deque<PendingPass> pending_passes;
  Sequence* parent = nullptr;  // The sequence that this one forks from. Cleared when the first pass is back.
  int forks = 0;               // The number of sequences that have this one as their `parent`.
  std::uint64_t cached_at = 0;
  // `snapshots` and `overshot` are used only for a model that needs snapshots.
  Snapshots snapshots{};  // Each snapshot is taken by the pass that holds its position.
  // The stages have run rejected draft tokens, and must go back to the snapshot before those tokens.
  bool overshot = false;
  bool is_moving = false;  // It starts again on another route once its passes are back.

  int saved = 0;         // The stages have been told to save the whole segments in this many tokens.
  int checkpointed = 0;  // The end of the latest checkpoint.
  std::vector<int>
      checkpoints;  // Where the prompt is to have checkpoints, besides those at regular intervals.
  std::vector<StageId> restoring;  // The stages that have yet to answer its Restore.
  int fetched_tokens = 0;          // As in Counters, for its Restore.

  [[nodiscard]] int unsent() const { return request->length - sent; }
  [[nodiscard]] bool is_away() const {
    return std::ranges::any_of(nodes, [](const Node* node) { return node->stage.is_away; });
  }
  [[nodiscard]] bool passes(const Node* node) const { return std::ranges::find(nodes, node) != nodes.end(); }
};

inline constexpr double kLongPromptS = 2;

// The work of one pipeline.
struct Lane {
  explicit Lane(const Pipeline& pipeline) : sizer(pipeline) {}

  [[nodiscard]] bool streams_run_alone() const { return decoding <= sizes->batches_in_flight; }
  // The prompt tokens of one batch that a stage or link has time for.
  [[nodiscard]] int allowance(const Resource& resource) const;
  // A prompt need not wait for a far longer one that has seconds to go.
  [[nodiscard]] bool may_overtake(int prompt_tokens) const;
  // Shares out the next batch's prefill chunk among the prompts, the oldest first. Prompts that may overtake
  // the oldest have first call on half of the chunk.
  void allot();

  BatchSizer sizer;
  std::shared_ptr<const BatchSizes> sizes = std::make_shared<BatchSizes>();
  // The sequences that have a request, and KV on any of the pipeline's stages.
  std::unordered_set<Sequence*> holders;
  std::deque<Sequence*> prefilling;
  std::deque<Sequence*> ready;  // The sequences that are ready for their next decode.
  // The sequences that wait for a free KV block, keyed by their request's arrival.
  std::map<std::uint64_t, Sequence*> stalled;
  // The sequences that are giving way to others. They are in neither `prefilling` nor `ready`, and do not
  // count in `decoding`, `decoding_batch` or `context`.
  std::deque<Sequence*> parked;
  bool has_changed = true;  // The lane's work has changed since `sizes` was chosen.
  int decoding = 0;
  int decoding_batch = 0;           // How many of the decoding sequences are batch work.
  int batch_tokens = 0;             // The most tokens of batch work that may go round the pipeline at once.
  double unshared_token_gap_s = 0;  // The inter-token latency that the streams would have without batch work.
  // The inter-token latency that only a few of the streams' tokens have exceeded, not counting batch work.
  double tail_token_gap_s = 0;
  std::int64_t context = 0;  // The total length of the decoding sequences, in tokens.
  std::int64_t weight = 0;   // The sum of PendingPass::weight over the passes in flight.
  int chunks = 0;            // The number of prefill chunks in flight.
  int spare_tokens = 0;      // The tokens of the next batch's prefill chunk that no prompt claims.
  double peak_pending = 0;   // The most prompt tokens that have been pending since the last admission.
  // The free KV on the routes of the last few admissions, scaled so that it falls below 1 when prompts should
  // slow down.
  double kv_room = 1;
};

// The state that all parts of a Scheduler read and change.
struct Ledger {
  explicit Ledger(Options chosen) : options(chosen) { lanes.emplace_back(network.pipelines()[0]); }

  // A request that no route could hold stays out of the queue, where it would hold up the others.
  void enqueue(Request& request);

  Options options;
  bool needs_snapshots = false;
  int usable_context = std::numeric_limits<int>::max();  // As in Topology.
  int layers = 0;
  Network network;
  std::vector<Lane> lanes;  // One for each of the network's pipelines.
  std::map<RequestId, Request> requests;
  RequestQueue waiting;
  Counters counters;
  std::uint64_t stamps = 0;
  std::vector<Action> actions;
};

}  // namespace millrace::schedule
