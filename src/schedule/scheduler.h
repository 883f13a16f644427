#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "schedule/messages.h"

namespace millrace::schedule {

// The source of draft tokens where a reply does not repeat earlier text.
enum class Drafter { kNone, kModel, kMtp };

// How conversations are cut up for the store.
struct SavingOptions {
  int segment_tokens = 64;
  int least_tokens = 512;  // A shorter sequence is soon computed again, and is not saved.
  // A model that needs snapshots takes a checkpoint after this many tokens of a reply, and after at least
  // twice as many of a prompt.
  int checkpoint_tokens = 512;

  bool operator==(const SavingOptions&) const = default;
};

// The store of conversations, as one model's scheduler sees it.
struct StoreView {
  const Catalog* catalog = nullptr;  // Null if nothing is stored. The driver changes it between calls.
  std::string identity;              // A secret, and all that KV depends on besides the tokens.
};

struct Options {
  double kv_fill = 1;  // The share of each stage's KV that is used.
  bool prefix_cache = true;
  int max_drafts = 15;  // The most draft tokens in one pass; 0 turns drafts off.
  bool drafts_repeats = true;
  Drafter drafter = Drafter::kNone;
  int max_run_ahead = 16;  // The most run-ahead steps granted at once; 0 turns run-ahead off.
  // Prefill chunks may raise other streams' inter-token latency to this multiple of what it is without them.
  double max_stretch = 2;
  // Batch work may raise the inter-token latency to this multiple of a lone stream's, if some tokens take
  // that long even without batch work.
  double max_batch_stretch = 2.5;
  SavingOptions saving;

  bool operator==(const Options&) const = default;
};

// The sequences and KV blocks that one stage holds.
struct StageUse {
  // The sequences that the stage has not been told to release, cached ones too. 0 means the stage is unused.
  int sequences = 0;
  int running = 0;        // The sequences that serve a request.
  int used_blocks = 0;    // The KV blocks held for requests.
  int cached_blocks = 0;  // The KV blocks held by the prefix cache, which are given up on demand.

  bool operator==(const StageUse&) const = default;
};

struct Counters {
  int waiting = 0;  // Requests without a route.
  int running = 0;
  std::uint64_t batches = 0;
  std::uint64_t preemptions = 0;    // Sequences given up for want of KV.
  std::uint64_t reroutes = 0;       // Sequences given up because a stage failed or drained.
  std::uint64_t prompt_tokens = 0;  // Prompt tokens dispatched, recomputation included.
  std::uint64_t cached_tokens = 0;  // Prompt tokens that were not computed, wherever they came from.
  // Of `cached_tokens`, those that all stages read from their own stores, and those for which some stage had
  // to ask another worker.
  std::uint64_t restored_tokens = 0;
  std::uint64_t fetched_tokens = 0;
  std::uint64_t failed_restores = 0;
  std::uint64_t drafted_tokens = 0;
  std::uint64_t accepted_drafts = 0;
  // Draft tokens from a draft model or an MTP layer that were scored. Scoring stops at each draft's first
  // miss.
  std::uint64_t guessed_tokens = 0;
  std::uint64_t right_guesses = 0;
  std::uint64_t run_ahead_steps = 0;
};

// Routes requests, counts their KV, forms batches and recovers from failures. It touches no clock, socket or
// thread, so equal events give equal actions in the simulator and in the server. One driver loop owns it:
//
//   for each event at hand:  perform(scheduler.step(event));
//   perform(scheduler.dispatch());
//
// Actions must be performed in order, and all of them. The driver may call step() while performing those of
// step(), to cancel a request for instance; actions that were already returned then still name that request.
class Scheduler {
 public:
  // Requests wait until a SetTopology gives them a route.
  explicit Scheduler(Options options = {}, StoreView store = {});
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;
  ~Scheduler();

  // Gives Emit, Redraw, Finish, Release, Save and Keep. Throws Error, changing nothing, for a topology with
  // an impossible edge, and for a request that is empty or already known.
  [[nodiscard]] std::vector<Action> step(Event event);
  // Gives Dispatch, Draft, Release, Save, Restore and Keep. Cheap when there is nothing to do.
  [[nodiscard]] std::vector<Action> dispatch();

  // The most tokens (prompt and max_tokens) that one request can have on some route; 0 without a route. A
  // longer request waits for a topology that can hold it, and holds up no other.
  [[nodiscard]] int longest_context() const;

  // The prompt and the tokens emitted so far; valid until the next step(). Empty once the request has ended.
  [[nodiscard]] std::span<const Token> tokens(RequestId request) const;
  [[nodiscard]] std::shared_ptr<const Route> route(RequestId request) const;  // Null unless it is running.
  // The prompt tokens found in the prefix cache or the store so far.
  [[nodiscard]] int cached_tokens(RequestId request) const;
  // How many of the prompt's tokens have their KV on the request's present route.
  [[nodiscard]] int computed_tokens(RequestId request) const;
  [[nodiscard]] StageUse use(StageId stage) const;
  // Whether unloading the stage now would lose work that is being saved.
  [[nodiscard]] bool has_unsaved_work(StageId stage) const;
  // The stored segments of the open requests.
  [[nodiscard]] std::vector<SegmentName> open_segments();
  // Whether the stage has never held more than this. A topology may then shrink it that far, at no loss.
  [[nodiscard]] bool has_stayed_within(StageId stage, int kv_blocks, int sequences) const;
  [[nodiscard]] Counters counters() const;
  // The tokens a second that the stages' costs predict for the requests that are running now, without drafts.
  [[nodiscard]] double predicted_tokens_per_s() const;

  // Recounts every block and batch, and aborts if they do not add up. For tests.
  void audit() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace millrace::schedule
